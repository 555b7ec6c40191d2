"""What machines add: legal footers, "external sender" banners, tracking links and encoded blobs."""

import re

from ahocorasick_rs import AhoCorasick, Implementation

from worker.text.email.lines import DECORATION, PUNCTUATION, is_personal
from worker.text.wording import any_of, folded, patterns, phrases

# A full stop within "No. 123" or "Ltd. and" ends nothing, and nor does a wrapped line.
_SENTENCE = re.compile(
    r"(?:[^.!?。！？\n]++|[.!?](?!\s)|\.(?= [a-z\d])|\n(?=[a-zà-ÿ])(?<=[^\n]{50}\n))*+"
    r"[.!?。！？]?\s*+"
)
_LABEL = rf"(?:{any_of(phrases.HEADINGS)}\W{{1,4}})?{any_of(phrases.EXTERNAL)}"
_EXTERNAL_TAG = re.compile(
    rf"^[ ⚠\ufe0f]*+(?:[\[(*<【]{{1,4}}+ ?{_LABEL} ?[\])*>】]{{1,4}}+:?"
    rf"|{_LABEL}(?::|[.!] |[.! ]*+$)) *+",
    re.IGNORECASE | re.MULTILINE,
)
_LEAD_IN = re.compile(rf"\W*+(?:{any_of(phrases.HEADINGS)}\W++)?(?:please |bitte |por favor,? )?")
_HEADINGS = frozenset(phrases.HEADINGS)
_SIGN_OFFS = frozenset(phrases.SIGN_OFFS)
_MAX_SENTENCE_CHARS = 800
_NEVER = 1000
_NOTICE_OPENING = re.compile(any_of(phrases.NOTICE_OPENINGS))
_SIGNS = frozenset(phrases.NOTICE_OPENINGS + phrases.NOTICES + phrases.THIS_MESSAGE)
_LEGAL_TERMS = frozenset(phrases.LEGAL_TERMS)
_BANNER_TERMS = frozenset(phrases.BANNER_TERMS)
_ALL = _SIGNS | _LEGAL_TERMS | _BANNER_TERMS | {*phrases.ABOUT_THIS_MESSAGE}
_find_phrases = AhoCorasick(_ALL, implementation=Implementation.DFA).find_matches_as_strings

_LINK = re.compile(r"(<?)(https?://[!#-'*-;=?-Z\\^-~]++)(>?)")
_BLOB = re.compile(
    r"(?<![\w+/-])[\w+/-]{60,}+={0,2}(?:\n(?:[\w+/]{2,}+={1,2}|(?=[A-Za-z]*+[\d+/])[\w+/]{12,}+)$)?",
    re.ASCII | re.MULTILINE,
)
_BLOB_BYTES = bytes(chr(byte).isalnum() or byte in b"_+/-" for byte in range(256))
_find_clues = AhoCorasick(phrases.REFERENCE_CLUES).find_matches_as_indexes


def without_external_tag(text: str) -> str:
    return _EXTERNAL_TAG.sub("", text[:200]) + text[200:]


def without_notices(text: str) -> str:
    found = set(_find_phrases(folded(text), overlapping=True))
    # Legal terms alone make a footer only below a sign-off, which ends its line.
    may_be_signed = found and any(
        line[-40:].lower().rstrip(", ").endswith(phrases.SIGN_OFFS)
        for line in text.split("\n")[:-1]
    )
    if found & _SIGNS or (found & _LEGAL_TERMS and may_be_signed):
        return "".join(_sentences_to_keep(text, found))
    return text


def _sentences_to_keep(text: str, in_text: set[str]) -> list[str]:
    kept: list[str] = []
    settled = 0  # below a signature, a footer takes the impersonal start of its line with it
    heading = ""  # held back until the next sentence shows what it heads
    follows_words = is_signed = False
    terms, needed = _LEGAL_TERMS, _NEVER  # how many of which terms make small print here
    for sentence in _SENTENCE.findall(text):
        plain = folded(sentence)
        if plain.strip(DECORATION + PUNCTUATION) in _HEADINGS:
            kept.append(heading)
            heading, settled = sentence, len(kept)
            continue
        if not any(map(str.isalpha, plain)):
            kept.append(sentence)
            settled = len(kept)
            continue
        found = {phrase for phrase in in_text if phrase in plain}
        is_notice = 8 <= len(plain) <= _MAX_SENTENCE_CHARS and (
            (found and _is_notice(plain, found, follows_words))
            or (is_signed and found.intersection(phrases.THIS_MESSAGE + phrases.CONFIDENTIAL))
            or needed <= len(found & terms)
        )
        is_own = (is_notice or is_signed) and (
            is_personal(sentence) or patterns.OWN_MATTER.search(plain)
        )
        if is_notice and not is_own:
            breaks = sentence[len(sentence.rstrip()) :].count("\n")
            kept[settled:] = ["\n" * breaks]
            settled = len(kept)
            if follows_words:
                # The further from a footer, the more it takes to be part of it.
                terms, needed = _LEGAL_TERMS, min(breaks, 2) or int(not is_signed)
            else:
                # The line below a banner is the request, however it is worded.
                terms, needed = _BANNER_TERMS, _NEVER if breaks else 1
        else:
            kept.append(heading + sentence)
            if is_own or not is_signed or "\n" in sentence:
                settled = len(kept)
            is_signed = is_signed or (follows_words and plain.removesuffix(",") in _SIGN_OFFS)
            follows_words, terms, needed = True, _LEGAL_TERMS, 2 if is_signed else _NEVER
        heading = ""
    return [*kept, heading]


def _is_notice(plain: str, found: set[str], follows_words: bool) -> bool:
    lead_in = _LEAD_IN.match(plain)
    if _NOTICE_OPENING.match(plain, lead_in.end() if lead_in else 0):
        return True
    is_legal = len(found & _LEGAL_TERMS) >= 3 - follows_words
    if found.intersection(phrases.THIS_MESSAGE) and (
        found.intersection(phrases.ABOUT_THIS_MESSAGE)
        or (is_legal and found.intersection(phrases.CONFIDENTIAL))
    ):
        return True
    return len(plain) > 40 and not found.isdisjoint(phrases.NOTICES)


def without_machine_text(text: str) -> str:
    if "://" in text:
        text = _LINK.sub(_unless_tracking, text)
    if _find_clues(text):
        text = patterns.REFERENCE.sub("", text)
    if b"\1" * 60 in text.encode(errors="ignore").translate(_BLOB_BYTES):
        text = _BLOB.sub(_unless_blob, text)
    return text


def _unless_tracking(link: re.Match[str]) -> str:
    # Mail clients write a link's target in angle brackets after its text.
    return "" if (link[1] and link[3]) or patterns.TRACKING_LINK.search(link[2]) else link[0]


def _unless_blob(found: re.Match[str]) -> str:
    """A path, a long identifier and words run together are not blobs."""
    run = found[0]
    lower, upper = sum(map(str.islower, run)), sum(map(str.isupper, run))
    is_one_case = max(lower, upper) > 0.7 * len(run) and len(set(run)) > 8
    has_parts = sum(map(run.count, "/_-")) * 8 > len(run)
    return run if is_one_case or has_parts else ""
