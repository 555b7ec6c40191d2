"""The fast WordPiece path against `tokenizers` reading the whole of each text."""

import functools
import pickle
import random
import subprocess
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import nanotoken
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Tokenizer, normalizers

from benchmarks.common import read_corpus
from tests.support.models import MINILM, ROBERTA
from worker.models.tokenizing import _READ_WHOLE, TicketTokenizer

CASED, MULTILINGUAL = "google-bert/bert-base-cased", "google-bert/bert-base-multilingual-cased"
MPNET = "sentence-transformers/all-mpnet-base-v2"
LIMIT = 48
# Combining marks of different classes that stripping accents leaves in place, and one it strips.
STEM, DOT, JOINER = "\U0001d165", "\U0001d16d", "\u034f"
MARKS = [chr(code) for code in range(0x20000) if unicodedata.combining(chr(code))]
PIECES = [
    *"aAsZ7 \t\n\r.,'#_[]<>éÉßİΣǅﬁ½你한あ😀¿",
    *"\x00\x0b\x0c\x1c\x7f\x85\xa0\xad\u200b\u2028\u3000\ufffd\ue000\U000e0001",
    *[STEM, DOT, JOINER, "\u0301", "\u0323", "##", "refund", "Unaffable ", "a" * 49, "é" * 50],
    *["[SEP]", "[CLS]", "[MASK]", "[UNK]", "[PAD]", "[sep]", "</s>", "<mask>", "SEP"],
    *["acme", "ACME", "Wi-Fi", "wi-fi", "two words", "<url>", "zork"],
]
WORDS = [
    AddedToken("acme"),
    AddedToken("Wi-Fi", normalized=False),
    AddedToken("two words"),
    AddedToken("<url>", lstrip=True, rstrip=True, normalized=False),
    AddedToken("zork", single_word=True),
    AddedToken("sep"),
]


@functools.cache
def description(name):
    return Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")).to_str()


def backend(name=MINILM, words=(), **normalizing):
    made = Tokenizer.from_str(description(name))
    made.add_tokens(list(words))
    if normalizing:
        made.normalizer = normalizers.BertNormalizer(**normalizing)
    return made


def with_pieces(pieces):
    """The uncased tokenizer, with these in place of its unused pieces."""
    text = description(MINILM)
    for number, piece in enumerate(pieces):
        text = text.replace(f'"[unused{number}]"', f'"{piece}"')
    return Tokenizer.from_str(text)


def assert_same(reference, texts, limit=LIMIT, library="nanotoken"):
    ours, real = TicketTokenizer(reference, limit), nanotoken.Tokenizer.encode_batch
    with patch.object(nanotoken.Tokenizer, "encode_batch", autospec=True, side_effect=real) as fast:
        batch, truncated = ours.tokenize(texts)
    assert fast.called == (library == "nanotoken")
    found = zip(texts, batch.tolist(), truncated, reference.encode_batch_fast(texts), strict=True)
    for text, ids, was_cut, encoding in found:
        whole = encoding.ids
        expected = whole if len(whole) <= limit else whole[: limit - 1] + whole[-1:]
        assert (ids, was_cut) == (expected, len(whole) > limit), ascii(text[:300])
    return truncated


def fuzzed(count, seed=0):
    dice = random.Random(seed)

    def piece():
        if dice.random() < 0.05:
            return chr(dice.choice([dice.randrange(0xD800), dice.randrange(0xE000, 0x20000)]))
        return dice.choice(MARKS if dice.random() < 0.1 else PIECES)

    return ["".join(piece() for _ in range(dice.randrange(60))) for _ in range(count)]


@pytest.mark.parametrize("name", [MINILM, CASED, MULTILINGUAL])
def test_the_corpus(name, shared):
    assert any(assert_same(backend(name), read_corpus(shared / "data/mixed-tickets.jsonl"), 256))


@pytest.mark.parametrize(("name", "end"), [(MINILM, 0x110000), (MULTILINGUAL, 0x32400)])
def test_every_code_point(name, end):
    """Inside a word, which shows whether it is dropped, splits the word or joins it.

    One tokenizer is enough for the planes that hold no letters.
    """
    points = [chr(code) for code in range(end) if not 0xD800 <= code < 0xE000]
    texts = ["a" + "b a".join(points[at : at + 256]) + "b" for at in range(0, len(points), 256)]
    assert not any(assert_same(backend(name), texts, 4096))


@pytest.mark.parametrize(
    "options",
    [
        *({"name": name} for name in (MINILM, CASED, MULTILINGUAL, MPNET)),
        {"name": MULTILINGUAL, "lowercase": True, "strip_accents": False},
        {"name": CASED, "lowercase": False, "strip_accents": True, "handle_chinese_chars": False},
        {"clean_text": False},
    ],
)
def test_fuzzed_text(options):
    assert set(assert_same(backend(**options), fuzzed(1500))) == {False, True}


def test_marks_are_sorted_as_tokenizers_sorts_them():
    reference = with_pieces([f"##{mark}" for mark in MARKS])
    texts = [f"a{DOT}{mark}{STEM} a{mark}{DOT}{mark}" for mark in [*MARKS, JOINER, "\u200b"]]
    assert_same(reference, [*texts, f"a{DOT}{JOINER}{STEM}" + " " * 20_000])
    swapped, held = (reference.encode(f"a{DOT}{between}{STEM}").ids for between in ("", JOINER))
    assert swapped != held


def test_long_words():
    texts = [
        f"x {letter * size} y" for letter in "aé한" for size in (33, 34, 50, 99, 100, 101, 999)
    ]
    assert_same(backend(), texts, 512)


def test_added_words_keep_to_tokenizers():
    assert_same(backend(words=WORDS), fuzzed(300), library="tokenizers")


def test_a_cut_in_a_long_text_changes_no_token():
    """The first cut falls in or near the last token that fits, or the first that doesn't."""
    texts = [
        ("a " * fitting).ljust(_READ_WHOLE - before_cut) + word + " " * 200 + tail
        for fitting in (0, LIMIT - 4, LIMIT - 3, LIMIT - 2)
        for word in ("unaffable", "q" * 101, "two words")
        for before_cut in (0, 4, len(word) - 1)
        for tail in ("", "more")
    ]
    assert set(assert_same(backend(), texts)) == {False, True}


def test_little_of_a_huge_text_is_read_once_it_fills_the_limit(monkeypatch):
    tokenizer, seen = TicketTokenizer(backend(), LIMIT), []
    encode_batch = nanotoken.Tokenizer.encode_batch

    def watched(self, texts, **options):
        seen.extend(texts)
        return encode_batch(self, texts, **options)

    monkeypatch.setattr(nanotoken.Tokenizer, "encode_batch", watched)
    assert tokenizer.tokenize(["." * 900_000, "你" * 900_000, "ok"])[1] == [True, True, False]
    assert list(map(len, seen)) == [_READ_WHOLE, _READ_WHOLE, 2]


def test_other_tokenizers_keep_to_tokenizers_quietly(caplog):
    assert_same(backend(ROBERTA), ["Where is my parcel?"], library="tokenizers")
    assert not caplog.records


def test_a_failed_check_falls_back_with_a_warning(monkeypatch, caplog):
    encode = nanotoken.Tokenizer.encode

    def splits_at_form_feeds(self, text):
        return encode(self, text.replace("\x0c", " "))

    monkeypatch.setattr(nanotoken.Tokenizer, "encode", splits_at_form_feeds)
    assert_same(backend(), ["re\x0cfund"], library="tokenizers")
    assert "nanotoken failed its check" in caplog.text


def test_no_texts_and_empty_texts():
    assert assert_same(backend(), []) == []
    assert assert_same(backend(), ("", " ", "\u200b")) == [False] * 3


def test_a_plug_in_can_pickle_the_tokenizer_and_give_it_any_iterable():
    tokenizer, texts = TicketTokenizer(backend(), LIMIT), fuzzed(50)
    assert pickle.loads(pickle.dumps(tokenizer)).encode(iter(texts)) == tokenizer.encode(texts)


def test_threads_share_one_tokenizer():
    chunks = [fuzzed(200, seed) for seed in range(4)]
    expected = list(map(TicketTokenizer(backend(), LIMIT).encode, chunks))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(TicketTokenizer(backend(), LIMIT).encode, chunks * 8)) == expected * 8


def test_the_cache_is_emptied_now_and_then(monkeypatch):
    tokenizer, cleared = TicketTokenizer(backend(), 512), []
    clear = nanotoken.Tokenizer.clear_cache
    monkeypatch.setattr(nanotoken.Tokenizer, "clear_cache", lambda x: cleared.append(clear(x)))
    texts = ["." * 510] * 1000  # 512,000 tokens
    first, *rest = (tokenizer.tokenize(texts)[0].ids.sum() for _ in range(34))
    assert len(cleared) == 1
    assert rest == [first] * 33


GROWTH = """
import resource, sys
from tokenizers import Tokenizer
from worker.models.tokenizing import TicketTokenizer

tokenizer = TicketTokenizer(Tokenizer.from_file(sys.argv[1]), 512)
for start in range(0, 600_000, 10_000):
    numbers = range(start, start + 10_000, 100)
    tokenizer.tokenize([" ".join(map(str, range(first, first + 100))) for first in numbers])
    with open("/proc/self/statm") as sizes:
        print(int(sizes.read().split()[1]) * resource.getpagesize())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ever_new_words_stop_taking_memory():
    command = [sys.executable, "-c", GROWTH, hf_hub_download(MINILM, "tokenizer.json")]
    sizes = list(map(int, subprocess.check_output(command).split()))
    assert sizes[-1] - sizes[10] < 8 * 2**20
