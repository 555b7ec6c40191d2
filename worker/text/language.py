"""Names the language of the sender's prose, whatever names, logs and messages are mixed in.

A detector takes a name or an address for a change of language, a product's English name for
English, and jargon for anything. So a vocabulary first tells which sentences are not English, and
the detector only names their language.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from itertools import filterfalse
from pathlib import Path
from string import ascii_letters

import numpy as np
from numpy.typing import NDArray

from worker.core.records import UNKNOWN_LANGUAGE
from worker.text.wording import any_of, patterns, phrases, words

_JOINING_WORDS = (phrases.ENGLISH - {"or", "not"}) | phrases.JOINING_WORDS
VOCABULARY_FILE = Path(__file__).with_name("english_words.txt")
_VOCABULARY = phrases.ENGLISH | phrases.SHORT_WORDS | {*VOCABULARY_FILE.read_text().split()}

# Characters from the start, and from the end, where a request follows a pasted log.
_GLANCE = 128, 64
_CLOSE_LOOK = 320, 160
_CHUNK = 4096
_IS_ENGLISH, _IS_KNOWN, _IS_UNKNOWN, _IS_FOREIGN = _KINDS = range(4)
_SLOT_BITS = 19  # one unknown word in 70 shares its slot with a listed one
_KEY_BYTES = 8
_KEY_MASKS = np.array([256**length - 1 for length in range(_KEY_BYTES + 1)], np.uint64)
# Of a letter outside ASCII only the first byte is kept, so it ends its word. The bytes left out
# start punctuation and emoji.
_LETTER_BYTES = {*range(ord("a"), ord("z") + 1), *range(0xC3, 0xEE)} - {0xE2}
_LOWER_LETTERS = bytes(byte * (byte in _LETTER_BYTES) for byte in bytes(range(256)).lower())

_SENTENCE_WORDS = 3
# The detector's least score, and least lead over English. With no foreign letter or listed word a
# text may be jargon or misspelt, so more is asked of it.
_WITH_A_SIGN, _WITH_NO_SIGN = (0.3, 0.05), (0.6, 0.08)
_ALL_UNKNOWN, _ONE_WORD = (0.48, 0.35), (0.75, 0.5)
# Fewer tickets in a language teach a model little, and may be the detector's mistakes.
_MIN_SHARE, _MIN_TICKETS = 0.02, 3

# Links, addresses, handles, paths, codes and masks.
_NOT_WORDS = re.compile(r"(?<![!-~])[!-~]*?(?:[@#_\\=<>{}0-9]|/[!-~]*/|[a-z]\.[a-z]|XX)[!-~]*")
_QUOTED = re.compile(r'"[^"\n]*"|[“„][^“”\n]*[“”]|«[^«»\n]*»|「[^「」\n]*」')
_SENTENCE = re.compile(r"[^\0\n.!?:;|()。！？：]{2,}")
_COURTESY = re.compile(
    rf"(?<!\w)(?:{any_of(phrases.GREETINGS + phrases.SIGN_OFFS)}\b"
    rf"|{any_of(phrases.SENT_FROM)}\b.*)",
    re.IGNORECASE,
)
_COURTESY_WORDS = frozenset(phrases.GREETINGS + phrases.SIGN_OFFS)
# The small words inside a title or a product's name.
_IN_TITLE = re.compile(r"(?<=. )[A-Z][a-z]*(?: (?:of|the|for|to))+(?= [A-Z])")
_LATIN = re.compile(r"[A-Za-z]+")
_NOT_LATIN = re.compile(r"[\u0370-\u1dff\u3040-\ud7ff]{2}")
_KANA, _HAN = re.compile(r"[\u3040-\u30ff]"), re.compile(r"[\u4e00-\u9fff]")
_UNSPACED = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{2}")


def languages_of(texts: Sequence[str]) -> list[str | None]:
    """ISO 639-1 codes, or UNKNOWN_LANGUAGE. None where a text is too short or odd to tell."""
    languages: list[str | None] = ["en"] * len(texts)
    for start in range(0, len(texts), _CHUNK):
        for place in _not_plainly_english(_ends(texts[start : start + _CHUNK], *_GLANCE)):
            languages[start + place] = _language_of(*_ends([texts[start + place]], *_CLOSE_LOOK))
    return languages


def common_languages(texts: Sequence[str]) -> tuple[str, ...]:
    """Those that a model fitted to these tickets reads. None at all if one of them has no name."""
    counts = Counter(filter(None, languages_of(texts)))
    enough = min(max(_MIN_SHARE * counts.total(), _MIN_TICKETS), max(counts.values(), default=0))
    common = tuple(sorted(language for language, count in counts.items() if count >= enough))
    return () if UNKNOWN_LANGUAGE in common else common


def _ends(texts: Sequence[str], head: int, tail: int) -> list[str]:
    """Less the two words that are cut, since a part of a word may look foreign."""
    return [
        text
        if len(text) <= head + tail
        else f"{text[:head].rstrip(ascii_letters)}\n{text[-tail:].lstrip(ascii_letters)}"
        for text in texts
    ]


def _not_plainly_english(texts: list[str]) -> list[int]:
    """Their places. Nearly every English ticket ends here, so it counts all their words at once."""
    samples = list(map(str.encode, texts))
    starts, keys = _starts_and_keys(b" ".join(samples))
    kinds = _KIND_OF_SLOT.take(_slots(keys))
    kinds[keys & np.uint64(0x8080808080808080) != 0] = _IS_FOREIGN
    ends = np.cumsum(np.fromiter(map(len, samples), np.intp, len(samples)) + 1)
    sizes = np.diff(starts.searchsorted(ends), prepend=0)
    rows = np.arange(0, len(texts) * len(_KINDS), len(_KINDS)).repeat(sizes)
    counts = np.bincount(rows + kinds, minlength=len(texts) * len(_KINDS))
    english, _, unknown, foreign = counts.reshape(-1, len(_KINDS)).T
    is_plain = (sizes > 0) & (foreign == 0) & (3 * unknown <= sizes) & (unknown <= 2 * english)
    return np.flatnonzero(~is_plain).tolist()


def _starts_and_keys(text: bytes) -> tuple[NDArray[np.intp], NDArray[np.uint64]]:
    """A word's key is its first eight letters as a number."""
    letters = b"\0%b%b" % (text.translate(_LOWER_LETTERS), bytes(_KEY_BYTES))
    is_letter = np.frombuffer(letters, np.uint8) != 0
    edges = np.flatnonzero(is_letter[1:] != is_letter[:-1])
    starts = edges[::2]
    at_every_byte = np.ndarray(len(text), "<u8", letters, offset=1, strides=(1,))
    return starts, at_every_byte[starts] & _KEY_MASKS.take(edges[1::2] - starts, mode="clip")


def _slots(keys: NDArray[np.uint64]) -> NDArray[np.int64]:
    return ((keys * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - _SLOT_BITS)).view(np.int64)


def _kind_of_each_slot() -> NDArray[np.int8]:
    kinds = np.full(2**_SLOT_BITS, _IS_UNKNOWN, np.int8)
    for kind, listed in (
        (_IS_KNOWN, _VOCABULARY),
        (_IS_ENGLISH, phrases.ENGLISH),
        (_IS_FOREIGN, phrases.FOREIGN),
    ):
        kinds[_slots(_starts_and_keys(" ".join(listed).encode())[1])] = kind
    return kinds


_KIND_OF_SLOT = _kind_of_each_slot()


def _language_of(text: str) -> str | None:
    text = _NOT_WORDS.sub(" ", text)
    unquoted, quotes = _QUOTED.subn("\n", text)
    if quotes and (
        len(unquoted.split()) > _SENTENCE_WORDS or patterns.UNSPACED_PROSE.search(unquoted)
    ):
        text = unquoted  # the rest is someone else's words
    if not text.isascii() and (other_script := _in_another_script(text)):
        return _named(other_script)
    sentences = _SENTENCE.findall(text.replace(" - ", "|"))
    english: list[str] = []
    other: list[str] = []
    for sentence in sentences:
        if lean := _lean_to_english(_own_words(sentence)):
            (english if lean > 0 else other).append(sentence)
    if not any(len(words(sentence)) > 1 for sentence in english):
        rest = " ".join(other or sentences)
        # An English title may outweigh the words around it.
        own = _own_words(rest)
        named = _named(rest) or (_named(" ".join(own)) if len(own) >= _SENTENCE_WORDS else None)
        return named or ("en" if english else None)
    if not other and not _is_a_sentence(text):  # it may only have borrowed its words
        return _named(text, is_likely=False) or "en"
    other = [sentence for sentence in other if _is_prose(sentence)]
    rest, in_english = " ".join(other), " ".join(english)
    if not other or (patterns.SPEAKS.search(in_english) and len(in_english) > 1.5 * len(rest)):
        return "en"
    # A reply's subject is in the language of whoever wrote first.
    is_subject = all(sentence in text.partition("\n")[0] for sentence in other) and "\n" in text
    is_reply = is_subject and phrases.FIRST_PERSON.isdisjoint(words(rest.lower()))
    if is_reply and (
        _is_a_sentence(in_english) or not patterns.PROGRAMS_ENGLISH.search(in_english)
    ):
        return "en"
    return _named(rest) or "en"


def _in_another_script(text: str) -> str:
    """Its words in such a script, unless they are a name or stand beside an English sentence."""
    if not _NOT_LATIN.search(text) or _is_a_sentence(_IN_TITLE.sub("", text)):
        return ""
    rest = _COURTESY.sub("", _LATIN.sub(" ", text))
    return "" if rest.istitle() and _LATIN.search(text) else rest.strip()


def _is_a_sentence(text: str) -> bool:
    """As opposed to the English of a program, or a product's name."""
    return bool(patterns.SPEAKS.search(text)) or not _JOINING_WORDS.isdisjoint(text.split())


def _own_words(sentence: str) -> list[str]:
    """In lower case, and less names: the words with a capital, but for the first."""
    found = words(sentence.lower() if sentence.isupper() else sentence)
    own = [word.lower() for word in found[:1] if not word.isupper() or word == "I"]
    for before, word, after in zip(found, found[1:], [*found[2:], ""], strict=False):
        in_name = word in phrases.PARTICLES and before.istitle() and after.istitle()
        if word == "I" or not (word[0].isupper() or in_name):
            own.append(word.lower())
    return own


def _lean_to_english(own: list[str]) -> int:
    """Other languages borrow English words and share short ones, but seldom the commonest."""
    lean = 0
    for place, word in enumerate(own):
        if _is_known(word):
            lean += 4 if word in phrases.ENGLISH else 2 if len(word) > 3 else len(word) > 1
        elif word in _COURTESY_WORDS:
            lean -= 1
        elif _UNSPACED.search(word):
            lean -= 100 if patterns.UNSPACED_PROSE.search(word) else 2
        elif word in phrases.FOREIGN or (place and not word.isascii()):  # the first may be a name
            lean -= 4
        else:
            lean -= 3
    return lean


def _is_known(word: str) -> bool:
    """English has résumé and café."""
    return word in _VOCABULARY or (len(word) > 3 and word.replace("é", "e") in _VOCABULARY)


def _is_prose(sentence: str) -> bool:
    """Whether it may be a foreign sentence, and not a name, an address or a greeting."""
    if _UNSPACED.search(sentence):
        return bool(patterns.UNSPACED_PROSE.search(sentence))
    sentence = _COURTESY.sub("", sentence)
    unknown = set(_own_words(sentence)) - _VOCABULARY - phrases.PARTICLES
    return len(unknown) > 1 and len(words(sentence)) >= _SENTENCE_WORDS


def _named(text: str, is_likely: bool = True) -> str | None:
    """The language, if there is reason enough to say that it is not English."""
    if not text.isascii() and _NOT_LATIN.search(text):
        # Product names would outweigh the few characters that such a sentence needs.
        return next(iter(_detector()(_LATIN.sub(" ", text))), UNKNOWN_LANGUAGE)
    found = words(text.lower())
    unknown = set(filterfalse(_is_known, found))
    if len(unknown & phrases.HINDI) > 1:
        return "hi"
    if not unknown or (len(found) == 1 and len(found[0]) < 7):
        return None
    min_score, min_lead = _WITH_NO_SIGN
    if len(found) == 1:
        min_score, min_lead = _ONE_WORD
    elif is_likely and (
        (unknown - phrases.PARTICLES) & phrases.FOREIGN or not "".join(unknown).isascii()
    ):
        min_score, min_lead = _WITH_A_SIGN
    elif is_likely and len(unknown) == len(found):
        min_score, min_lead = _ALL_UNKNOWN
    scores = _detector()(" ".join(found))
    language, score = next(iter(scores.items()), ("en", 0))
    if score >= min_score and score - scores.get("en", 0) >= min_lead:
        return language
    # Swahili, or Tamil in Latin letters. Unlike jargon and slips, their words end in vowels.
    vowel_ended = [word for word in unknown & {*text.split()} if word[-1] in "aiou" and word[3:]]
    is_other = len(vowel_ended) > 1 and 2 * len(unknown) >= len(found) > _SENTENCE_WORDS
    return UNKNOWN_LANGUAGE if is_other and phrases.ENGLISH.isdisjoint(found) else None


@cache
def _detector() -> Callable[[str], dict[str, float]]:
    """It scores languages, the likeliest first. eldc is the better, but lacks some wheels."""
    try:
        import eldc
    except ImportError:
        from py3langid.langid import MODEL_FILE, LanguageIdentifier

        identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
        identifier.set_languages(phrases.LANGUAGES.intersection(identifier.labels))
        # The root brings its chances to the scale of eldc's scores.
        return lambda text: {name: chance**0.5 for name, chance in identifier.rank(text)}
    eldc.init()
    detector = eldc.instance()  # with settings that other users of the library cannot change
    detector.set_scores(eldc.MAX_SCORES)
    return lambda text: detector.detect_details(text).scores
