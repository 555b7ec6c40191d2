"""Text to token IDs, up to a model's token limit. WordPiece runs on nanotoken, which is faster."""

import enum
import hashlib
import itertools
import logging
import re
from array import array
from collections.abc import Sequence
from itertools import chain, compress

import nanotoken
import numpy as np
import orjson
from numpy.typing import NDArray
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from worker.core.records import Encoded
from worker.errors import UsageError
from worker.models.files import cached
from worker.models.tokens import TokenBatch

# Each call that runs at once has a cache of words, which this holds to about 30 MB.
_CACHED_WORDS = 2**16
# A full cache takes no new word, so one that a burst of junk has filled would stay slow for ever.
_CACHE_LIFE_TOKENS = 2**24
_READ_WHOLE = 16_384  # characters; a longer text is read only as far as it is needed
_CHECK_TEXTS = (
    "",
    " Re: ORDER #12345 wasn't paid,  unrefundable?! a_b@example.com ##ing $5.00 [SEP]\r\n",
    "café cafe\u0301 İß ΟΔΟΣ ﬁ Ａ１½ a\u0301\u0323 a\U0001d16d\U0001d165 ¿qué?",
    "你好 こんにちは 안녕하세요 Привет مرحبا नमस्ते สวัสดี 😀",
    "a\tb\x0bc\x0cd\x00e\x1cf\x85g\xa0h\u200bi\u2028j\u3000k\ufffdl",
    " ".join(letter * count for letter in "aé" for count in (100, 101)),
    " ".join(f"a{chr(code)}b" for code in range(0, 0x20000, 211) if not 0xD800 <= code < 0xE000),
)

log = logging.getLogger(__name__)


class WordPiece:
    """Safe to call from several threads. It runs on the caller's, without the GIL."""

    def __init__(self, backend: Tokenizer, max_tokens: int, closing_tokens: int) -> None:
        """`closing_tokens` counts the control tokens that follow the text."""
        # With its added tokens, nanotoken would read a typed [SEP] as the control token.
        description = orjson.loads(backend.to_str()) | {"added_tokens": []}
        nanotoken.set_cache_entries(_CACHED_WORDS)
        self._tokenizer = nanotoken.Tokenizer.from_json(orjson.dumps(description))
        self.whole = self._tokenizer.encode  # with its control tokens, however long
        self._backend = backend
        self._tokens_since_clearing = 0  # threads may lose a count, which does no harm
        self._max_tokens, self._closing_tokens = max_tokens, closing_tokens
        # A cut can change the tokens of the word that it falls in.
        self._enough_tokens = max_tokens + backend.model.max_input_chars_per_word

    def tokenize(self, texts: Sequence[str]) -> tuple[TokenBatch, list[bool]]:
        if max(map(len, texts), default=0) > _READ_WHOLE:
            texts = list(map(self._clip, texts))
        # One token past the limit shows that a text was truncated. It is then taken out.
        rows = self._tokenizer.encode_batch(texts, max_length=self._max_tokens + 1, parallel=False)
        self._tokens_since_clearing += len(rows.ids)
        if self._tokens_since_clearing > _CACHE_LIFE_TOKENS:
            self._tokens_since_clearing = 0
            self._tokenizer.clear_cache()
        ids, offsets = rows.ids.view(np.int32), rows.offsets.astype(np.int32)
        truncated = rows.lengths > self._max_tokens
        if extra := (offsets[1:][truncated] - self._closing_tokens - 1).tolist():
            bounds = itertools.pairwise([-1, *extra, len(ids)])
            data = ids.data
            ids = np.frombuffer(b"".join(data[gap + 1 : end] for gap, end in bounds), np.int32)
            offsets[1:] -= truncated.cumsum(dtype=np.int32)
        return TokenBatch(ids, offsets), truncated.tolist()

    def __reduce__(self) -> tuple[type["WordPiece"], tuple[Tokenizer, int, int]]:
        """A plug-in may send its tokenizer to another process, and nanotoken's can't be pickled."""
        return WordPiece, (self._backend, self._max_tokens, self._closing_tokens)

    def _clip(self, text: str) -> str:
        size = _READ_WHOLE
        while size < len(text) and len(self.whole(text[:size])) <= self._enough_tokens:
            size *= 8
        return text[:size]


def checked_wordpiece(backend: Tokenizer, max_tokens: int, closing_tokens: int) -> WordPiece | None:
    """None for another kind of tokenizer, and for one that fails its check."""
    if not (
        isinstance(backend.model, models.WordPiece)
        and isinstance(backend.normalizer, normalizers.BertNormalizer)
        and isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
    ):
        return None
    try:
        wordpiece = WordPiece(backend, max_tokens, closing_tokens)
        if all(wordpiece.whole(x).tolist() == backend.encode(x).ids for x in _CHECK_TEXTS):
            return wordpiece
        cause = "its token IDs differ"
    except ValueError as error:
        cause = str(error)
    log.warning("nanotoken failed its check (%s). Using tokenizers, which is slower.", cause)
    return None


# What normalisers treat differently: case, accents, widths, scripts, blanks and controls.
_FINGERPRINT_TEXT = (
    " Re: ORDER #12345 wasn't paid,  café İß ﬁ Ａ１½ e\u0301\t\r\n"
    "你好 こんにちは Привет مرحبا 😀\u200b\x07. "
)
# The end of a text is tokenized in growing pieces, until one holds enough or the last is reached.
_TAIL_CHARACTERS_PER_TOKEN = (8, 32, 128)
_CUT_WORD_TOKENS = 16  # the first tokens of a piece may come from half a word
# A cut can change the tokens of the word that it falls in, so keep this many past the limit.
_SPARE_TOKENS = 128
_CHARACTERS_PER_TOKEN = 6  # English has four to five
_STEP_CHARACTERS = 32_768
_KEPT_WORD_BYTES = 30 * 2**20
_SURROGATE = re.compile("[\ud800-\udfff]")


class TicketTokenizer:
    """Safe to call from several threads. It releases the GIL while it splits text."""

    def __init__(
        self, backend: Tokenizer, max_tokens: int, *, tail_share: float = 0, prompt: str = ""
    ) -> None:
        """A text over the limit gives `tail_share` of its tokens from its end, and the rest from
        its start. The `prompt` goes before each text, and is never cut.
        """
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True  # a typed [SEP] is text
        self.max_tokens = max_tokens
        self._backend = backend
        self._before, self._after = _control_tokens_around_text(backend)
        self._room = max_tokens - len(self._before) - len(self._after)
        self._prompt = prompt
        for_text = self._room - len(backend.encode(prompt, add_special_tokens=False))
        if prompt and for_text < 1:
            raise UsageError(
                f"The model's prompt fills all {max_tokens} tokens. Raise --max-ticket-tokens."
            )
        self.tail_share = tail_share
        self._tail_tokens = round(for_text * tail_share)
        self.unknown_id, self._disarmed = _control_tokens_in_vocabulary(backend)
        self._clipper = _Clipper(backend, self._room)
        # The faster ways know nothing of words that were added to the vocabulary.
        is_plain = all(token.special for token in backend.get_added_tokens_decoder().values())
        self._wordpiece = None
        if is_plain and not self._disarmed:
            self._wordpiece = checked_wordpiece(backend, max_tokens, len(self._after))
        self._by_word = is_plain and _reads_each_word_alone(backend)
        self._words: dict[str, bytes] = {}
        self._word_bytes = 0  # threads may lose a count, which does no harm

    def tokenize(self, texts: Sequence[str]) -> tuple[TokenBatch, list[bool]]:
        """Each text's tokens, up to the token limit, and whether it was truncated."""
        try:
            return self._tokenize(texts)
        except (TypeError, UnicodeEncodeError):  # one unpaired surrogate must not fail the rest
            return self._tokenize([_SURROGATE.sub("\ufffd", text) for text in texts])

    def encode(self, texts: Sequence[str]) -> list[Encoded]:
        """The same, as Python lists."""
        batch, truncated = self.tokenize(list(texts))
        return list(map(Encoded, batch.tolist(), truncated))

    def decode(self, token_ids: Sequence[int]) -> str:
        text: str = self._backend.decode(list(token_ids))
        return text

    @property
    def vocabulary_size(self) -> int:
        size: int = self._backend.get_vocab_size()
        return size

    def fingerprint(self) -> bytes:
        """What it does rather than how its files spell it, which varies by library release."""
        limits = [self.max_tokens, *filter(None, [self._tail_tokens, self._prompt])]

        description = self._backend.to_str()

        def compute() -> bytes:  # a second, for a large vocabulary
            model = orjson.loads(description)["model"]
            merges = [m if isinstance(m, str) else " ".join(m) for m in model.get("merges", [])]
            sample = self._backend.encode(_FINGERPRINT_TEXT).ids
            facts = [self._backend.get_vocab(), merges, sample, *limits]
            return hashlib.sha256(orjson.dumps(facts, option=orjson.OPT_SORT_KEYS)).digest()

        return cached("fingerprint", orjson.dumps(limits) + description.encode(), compute)

    def _tokenize(self, texts: Sequence[str]) -> tuple[TokenBatch, list[bool]]:
        texts = [self._prompt + text for text in texts] if self._prompt else texts
        batch, truncated = self._starts(texts)
        if not (self._tail_tokens and any(truncated)):
            return batch, truncated
        ids, ends = batch.ids.copy(), batch.offsets[1:] - len(self._after)
        for text, end in compress(zip(texts, ends.tolist(), strict=True), truncated):
            tail = self._tail(text.rstrip())
            ids[end - len(tail) : end] = tail
        return TokenBatch(ids, batch.offsets), truncated

    def _tail(self, text: str) -> NDArray[np.integer]:
        enough = self._tail_tokens + _CUT_WORD_TOKENS
        for characters in _TAIL_CHARACTERS_PER_TOKEN:
            ids = self._whole(text[-enough * characters :])
            if len(ids) >= enough or len(text) <= enough * characters:
                break
        return ids[-self._tail_tokens :]

    def _whole(self, text: str) -> NDArray[np.integer]:
        """Every token of the text, and no control token."""
        if self._wordpiece:
            ids: NDArray[np.uint32] = self._wordpiece.whole(text)
            return ids[len(self._before) : len(ids) - len(self._after)]
        return np.frombuffer(self._split([text])[0], np.int32)

    def _starts(self, texts: Sequence[str]) -> tuple[TokenBatch, list[bool]]:
        if self._wordpiece:
            return self._wordpiece.tokenize(texts)
        rows, room = self._split(list(map(self._clipper.clip, texts))), 4 * self._room
        before, after = self._before.tobytes(), self._after.tobytes()
        tickets = [array("i", before + row[:room] + after) for row in rows]
        return TokenBatch.of(tickets), [len(row) > room for row in rows]

    def _split(self, texts: list[str]) -> list[bytes]:
        """Each text's IDs, as int32. SentencePiece is slow, and most words have been met before."""
        if not self._by_word:
            return self._split_afresh(texts)
        known, rows = self._words, [text.split(" ") for text in texts]
        # A combining mark is read with the space before it, which a first word lacks.
        for row in rows:
            row[0] += " "
        new = list(set(chain.from_iterable(rows)).difference(known))
        found = self._split_afresh([word if word.endswith(" ") else " " + word for word in new])
        known.update(zip(new, found, strict=True))
        self._word_bytes += 150 * len(new) + 8 * sum(map(len, new))
        if self._word_bytes > _KEPT_WORD_BYTES:
            self._words, self._word_bytes = {}, 0  # a new one, since other threads may read this
        return [b"".join(map(known.__getitem__, row)) for row in rows]

    def _split_afresh(self, texts: list[str]) -> list[bytes]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        rows, disarmed = [encoding.ids for encoding in encodings], self._disarmed
        if disarmed and not disarmed.keys().isdisjoint(chain.from_iterable(rows)):
            rows = [[disarmed.get(token, token) for token in row] for row in rows]
        return [array("i", row).tobytes() for row in rows]


def _reads_each_word_alone(backend: Tokenizer) -> bool:
    """As transformers builds SentencePiece."""
    steps = backend.pre_tokenizer
    return (
        isinstance(backend.normalizer, normalizers.Precompiled)
        and isinstance(steps, pre_tokenizers.Sequence)
        and isinstance(steps[0], pre_tokenizers.WhitespaceSplit)
        and getattr(steps[1], "prepend_scheme", None) == "always"
    )


def _control_tokens_around_text(backend: Tokenizer) -> "tuple[array[int], array[int]]":
    sample = backend.encode("a")
    text = [place for place, added in enumerate(sample.special_tokens_mask) if not added]
    return array("i", sample.ids[: text[0]]), array("i", sample.ids[text[-1] + 1 :])


def _control_tokens_in_vocabulary(backend: Tokenizer) -> tuple[int | None, dict[int, int]]:
    """A SentencePiece vocabulary holds `</s>` as a piece, so text can still spell it.

    Gives the unknown token, and a map from each such token to it.
    """
    control = {i: t.content for i, t in backend.get_added_tokens_decoder().items() if t.special}
    unknown = next((i for i, text in control.items() if "unk" in text.lower()), None)
    if unknown is None:
        return None, {}
    return unknown, {
        token: unknown
        for token, text in control.items()
        if token != unknown and token in backend.encode(text, add_special_tokens=False).ids
    }


class _Kind(enum.IntEnum):
    UNSEEN = 0
    COUNTS = 1
    DROPPED = 2
    BLANK = 3  # a run of these is as good as one
    FUSES = 4  # a long enough run of these is one unknown token


class _Clipper:
    """Cuts long text before it is tokenized, without changing the tokens within the limit.

    Most long text reaches the limit with its first few thousand characters. The rest has long
    stretches that make few tokens: blanks, invisible characters, a word too long to be split.
    Those are squeezed first. The tokenizer itself is asked which characters are which.
    """

    def __init__(self, backend: Tokenizer, token_limit: int) -> None:
        self._backend = backend
        self._enough_tokens = token_limit + _SPARE_TOKENS
        self._short_characters = self._enough_tokens * _CHARACTERS_PER_TOKEN
        self._longest_word: int | None = getattr(backend.model, "max_input_chars_per_word", None)
        self._kinds = np.zeros(0x110000, np.uint8)  # by code point, filled in as they are met

    def clip(self, text: str) -> str:
        wanted = self._short_characters
        if len(text) <= wanted:
            return text
        kept, read = text[:wanted], wanted
        while (tokens := self._count(kept[:wanted])) < self._enough_tokens:
            if read >= len(text) and len(kept) <= wanted:
                break
            kept = self._squeeze(kept)
            if len(kept) >= wanted:
                wanted = int(wanted * min(8, 1.25 * self._enough_tokens / max(tokens, 1)))
            while len(kept) < wanted and read < len(text):
                kept = self._squeeze(kept + text[read : read + _STEP_CHARACTERS])
                read += _STEP_CHARACTERS
        return kept[:wanted]

    def _count(self, text: str) -> int:
        return len(self._backend.encode_batch_fast([text], add_special_tokens=False)[0])

    def _squeeze(self, text: str) -> str:
        codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
        kinds = self._kinds_of(codes)
        visible = kinds != _Kind.DROPPED.value
        codes, kinds = codes[visible], kinds[visible]
        starts = np.flatnonzero(np.diff(kinds, prepend=np.uint8(_Kind.UNSEEN)))
        lengths = np.diff(starts, append=len(kinds))
        limits = np.full(len(_Kind), len(kinds))
        limits[_Kind.BLANK], limits[_Kind.FUSES] = 1, (self._longest_word or 1) + 1
        kept = np.minimum(lengths, limits[kinds[starts]])
        places = np.arange(kept.sum()) + np.repeat(starts - (kept.cumsum() - kept), kept)
        return str(codes[places].tobytes(), "utf-32-le")

    def _kinds_of(self, codes: NDArray[np.uint32]) -> NDArray[np.uint8]:
        kinds = self._kinds.take(codes)
        if kinds.all():
            return kinds
        for code in np.unique(codes[kinds == _Kind.UNSEEN.value]):
            self._kinds[code] = self._kind(chr(code))
        return self._kinds.take(codes)

    def _kind(self, character: str) -> _Kind:
        words = self._words(f"q{character}z")
        if words == self._words("qz"):
            return _Kind.DROPPED
        if words == self._words("q z") == self._words(f"q{character} {character}z"):
            return _Kind.BLANK
        if self._longest_word:
            fuses = len(words) == 1
        else:
            fuses = len({self._count(character * repeats) for repeats in (1, 2, 200)}) == 1
        return _Kind.FUSES if fuses else _Kind.COUNTS

    def _words(self, text: str) -> list[str]:
        normalizer, splitter = self._backend.normalizer, self._backend.pre_tokenizer
        text = normalizer.normalize_str(text) if normalizer else text
        return [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
