"""Names the language of the sender's prose, whatever names, logs and messages are mixed in.

The detector takes a name or an address for a change of language, and a product's English name
for English. So where a text is mixed, it is asked about each sentence, less such words.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence

import eldc

from worker.delivery.model import UNKNOWN_LANGUAGE
from worker.text.language.english import places_not_plainly_english
from worker.text.language.words import ENGLISH, FOREIGN, PARTICLES, SHARED

# Characters from the start, and from the end, where a request follows a pasted log.
_GLANCE = 128, 64
_CLOSE_LOOK = 320, 160

_MIN_LEAD = 0.08  # over the score for English
# With no foreign letter or listed word a text may be jargon, so more is asked of it.
_MIN_SCORE = 0.65
_MIN_TERSE_LEAD = 0.25
_SENTENCE_WORDS = 3
# Fewer tickets in a language teach a model little, and may be the detector's mistakes.
_MIN_SHARE, _MIN_TICKETS = 0.02, 3
_CHUNK = 4096

# Links, addresses, handles, paths, codes and masks.
_NOT_WORDS = re.compile(r"(?<![!-~])[!-~]*?(?:[@#_\\=<>{}0-9]|/[!-~]*/|[a-z]\.[a-z]|XX)[!-~]*")
_MASK = re.compile(r"XX+")
_QUOTED = re.compile(r'"[^"\n]*"|[“„][^“”\n]*[“”]|«[^«»\n]*»|「[^「」\n]*」')
_SENTENCE = re.compile(r"[^\0\n.!?:;|()。！？：]{2,}")
_WORD = re.compile(r"[^\W\d_][^\s\d_,.!?:;]*")
# The small words inside an English title or product name.
_IN_TITLE = re.compile(r"(?<=.)([A-Z][a-z]*)(?: (?:of|the|and|for|in|with|to|on|a))+(?= [A-Z])")
_ASCII_WORD = re.compile(r"[A-Za-z]+")
_NOT_LATIN = re.compile(r"[\u0370-\u1dff\u3040-\ud7ff]{2}")
_UNSPACED = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{2}")
# What a sentence in those scripts has, and a name or an address seldom does.
_UNSPACED_PROSE = re.compile(
    r"[\u0e00-\u0eff]{20}|[をはがのにで].{,12}[ぁ-ん]|ま[すせし]|です|ない|さい|を"
    r"|[的了我你您请請吗嗎不没沒是在无無要能未已此]|(?:(?![市区區県县省司社])[\u3040-\u9fff]){12}"
)

eldc.init()
_detector = eldc.instance()  # with settings that other users of the library cannot change
_detector.set_scores(eldc.MAX_SCORES)


def languages_of(texts: Sequence[str]) -> list[str | None]:
    """ISO 639-1 codes, or UNKNOWN_LANGUAGE. None where a text is too short or odd to tell."""
    languages: list[str | None] = ["en"] * len(texts)
    glances = _ends(texts, *_GLANCE)
    for place in places_not_plainly_english(glances):
        if not texts[place]:
            languages[place] = None
        elif not _is_english_throughout(glances[place]):
            languages[place] = _language_of(*_ends([texts[place]], *_CLOSE_LOOK))
    return languages


def common_languages(texts: Sequence[str]) -> tuple[str, ...]:
    """Those that a model fitted to these tickets reads. None at all if one of them has no name."""
    counts: Counter[str] = Counter()
    for start in range(0, len(texts), _CHUNK):
        counts.update(filter(None, languages_of(texts[start : start + _CHUNK])))
    enough = min(max(_MIN_SHARE * counts.total(), _MIN_TICKETS), max(counts.values(), default=0))
    common = tuple(sorted(language for language, count in counts.items() if count >= enough))
    return () if UNKNOWN_LANGUAGE in common else common


def _ends(texts: Sequence[str], head: int, tail: int) -> list[str]:
    """The two words that are cut get a mask, since a part of a word may look foreign."""
    most = head + tail
    return [text if len(text) <= most else f"{text[:head]}XX\nXX{text[-tail:]}" for text in texts]


def _is_english_throughout(text: str) -> bool:
    """Most texts that are not plainly English only have rare words."""
    if not text.isascii() or not FOREIGN.isdisjoint(text.lower().split()):
        return False
    sentences = _SENTENCE.findall(_MASK.sub("", text))
    whole = [sentence for sentence in sentences if len(sentence.split()) >= _SENTENCE_WORDS]
    return {*map(_detector.detect, whole or [text])} == {"en"}


def _language_of(text: str) -> str | None:
    text = _NOT_WORDS.sub(" ", text)
    unquoted, quotes = _QUOTED.subn("\n", text)
    if quotes and (len(unquoted.split()) > _SENTENCE_WORDS or _UNSPACED_PROSE.search(unquoted)):
        text = unquoted  # the rest is someone else's words
    sentences = {sentence: _less_names(sentence) for sentence in _SENTENCE.findall(text)}
    if not any(map(_has_english, sentences.values())):
        words = [word for of_sentence in sentences.values() for word in of_sentence]
        english = "en" if _detector.detect(text) == "en" else None
        return _other_than_english(" ".join(sentences), words) or english
    prose = {sentence: words for sentence, words in sentences.items() if _is_prose(sentence, words)}
    named = {s: found for s, words in prose.items() if (found := _other_than_english(s, words))}
    if len(languages := set(named.values())) > 1:
        return _other_than_english(" ".join(named), [])
    return languages.pop() if languages else "en"


def _less_names(sentence: str) -> list[str]:
    """Its first word and those with no capital, in lower case."""
    if _UNSPACED.search(sentence):
        sentence = _IN_TITLE.sub(r"\1", sentence)
    words = _WORD.findall(sentence.lower() if sentence.isupper() else sentence)
    return [word.lower() for word in words[:1]] + [w for w in words[1:] if not w[0].isupper()]


def _has_english(words: list[str]) -> bool:
    if not ENGLISH.isdisjoint(words):
        return True
    return len(words) > 1 and _detector.detect(" ".join(words)) == "en"


def _is_prose(sentence: str, words: list[str]) -> bool:
    """Whether it may be a sentence in another language, and not a name or an address."""
    if _UNSPACED.search(sentence):
        return bool(_UNSPACED_PROSE.search(sentence))
    others = {word for word in words if len(word) > 1} - PARTICLES - ENGLISH - SHARED
    is_mostly_other = len(others) > max(1, len(ENGLISH.intersection(words)))
    has_foreign = bool(others & FOREIGN) and len(others) > 1
    return (is_mostly_other or has_foreign) and len(sentence.split()) >= _SENTENCE_WORDS


def _other_than_english(text: str, less_names: list[str]) -> str | None:
    """The language, if the detector is sure that it is not English."""
    if not text.isascii() and _NOT_LATIN.search(text):
        # Product names would outweigh the few characters that such a sentence needs.
        language: str = _detector.detect(_ASCII_WORD.sub(" ", text))
        return UNKNOWN_LANGUAGE if language == "und" else language
    whole = _WORD.findall(text.lower())
    if found := _sure_of(whole):
        return found
    own = [word for word in less_names if word not in ENGLISH]
    return _sure_of(own) if own != whole and _has_foreign(set(own) - PARTICLES) else None


def _has_foreign(words: Collection[str]) -> bool:
    return not FOREIGN.isdisjoint(words) or not all(map(str.isascii, words))


def _sure_of(words: list[str]) -> str | None:
    if len(words) < 2:
        return None
    found = _detector.detect_details(" ".join(words))
    language: str = found.language
    score = found.scores.get(language, 0)
    lead = score - found.scores.get("en", 0)
    if _has_foreign(words):
        return language if lead >= _MIN_LEAD else None
    min_lead = _MIN_TERSE_LEAD if len(words) <= _SENTENCE_WORDS else _MIN_LEAD
    return language if lead >= min_lead and score >= _MIN_SCORE else None
