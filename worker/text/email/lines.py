"""What kind of line this is: a sentence, a name, a way to reach someone, or a program's output."""

import re

from worker.text.wording import any_of, folded, patterns, phrases, words

DECORATION = " \t*_-=~#—–─━[]()<>【】「」|+"
PUNCTUATION = ",.!:;，。！：、"
ADDRESS = re.compile(r"[\w.+-]@[\w-]{1,63}\.\w")
CJK = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]")
TROUBLE = re.compile(rf"\b{any_of(phrases.TROUBLES)}")


def bare(line: str) -> str:
    return folded(line).strip(DECORATION + PUNCTUATION)


def lower_case_words(text: str) -> list[str]:
    return [word for word in words(text) if word.islower()]


def is_contact(line: str) -> bool:
    return bool(patterns.CONTACT.search(line))


def is_personal(text: str) -> bool:
    """Whether someone speaks of themselves here, or asks a question."""
    return (
        text.rstrip().endswith(("?", "？"))
        or not phrases.FIRST_PERSON.isdisjoint(words(text.lower()))
        or bool(patterns.FIRST_PERSON.search(text))
    )


def is_request(line: str) -> bool:
    """Whether it has a word that no name, title, address or slogan has."""
    if (
        patterns.POSTSCRIPT.match(line)
        or patterns.PROGRAM_OUTPUT.search(line)
        or patterns.CJK_SENTENCE.search(line)
    ):
        return True
    plain = _without_contacts(line).replace("no.", "").removeprefix("i.")
    # Any other capital alone is an initial.
    found = (word.lower() for word in words(plain) if word == "I" or word != word[0].upper())
    if plain.endswith("?") or not phrases.REQUEST_WORDS.isdisjoint(found):
        return True
    return "n't" in folded(plain) or bool(TROUBLE.search(folded(plain)))


def is_sentence(line: str) -> bool:
    """As opposed to a line of a signature."""
    if is_request(line):
        return True
    plain = _without_contacts(line)
    found = words(plain)
    lower = sum(len(w) > 1 and w.islower() and w not in phrases.NAME_PARTICLES for w in found)
    if plain.endswith((".", "!")):
        return lower >= 2 or (plain.isupper() and len(found) >= 5)
    if len(found) >= 9 and sum(map(str.isupper, set(found))) >= 7 and "|" not in plain:
        return True
    return lower >= 6 or (lower >= 3 and lower >= len(found) - 2 and not is_contact(line))


def is_name(line: str) -> bool:
    """Whether a signature could start with this line."""
    if len(line) > 160 or is_sentence(line):
        return False
    found = words(line)
    capitals = sum(not word.islower() for word in found)
    return len(found) == 1 or capitals >= 2 or capitals == len(found) or is_contact(line)


def _without_contacts(line: str) -> str:
    if "@" not in line and "www." not in line and "//" not in line:
        return line
    return " ".join(part for part in line.split() if not patterns.CONTACT.search(part))
