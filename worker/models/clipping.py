"""Cut long text before tokenizing, without changing the tokens of the model's token limit.

Most long text reaches the limit with its first few thousand characters. The rest has long
stretches that make few tokens: blanks, invisible characters, a word too long to be split. Those
are squeezed first. The tokenizer itself is asked which characters are which.
"""

import enum

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

# A cut can change the tokens of the word that it falls in, so keep this many past the limit.
_SPARE_TOKENS = 128
_CHARACTERS_PER_TOKEN = 6  # English has four to five
_STEP_CHARACTERS = 32_768


class _Kind(enum.IntEnum):
    UNSEEN = 0
    COUNTS = 1
    DROPPED = 2
    BLANK = 3  # a run of these is as good as one
    FUSES = 4  # a long enough run of these is one unknown token


class Clipper:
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
