"""A ticket as people really send it: after a story or a log, inside a mail, or with a threat."""

import json
import random
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from examples.builtin.corpus import HERE, Example, is_held_out

Tokens = list[int]
_FEWEST_BACKGROUND_TOKENS = 30


class Form(NamedTuple):
    """A ticket's tokens in three parts. The labels are those of `request`."""

    example: Example
    before: Tokens
    request: Tokens
    after: Tokens


def wrappers(*, held_out: bool) -> dict[str, list[str]]:
    kinds = json.loads((HERE / "wrappers.json").read_bytes())
    return {kind: [t for t in texts if is_held_out(t) == held_out] for kind, texts in kinds.items()}


class Wrapper:
    def __init__(
        self,
        tokenize: Callable[[Sequence[str]], list[Tokens]],
        texts: dict[str, list[str]],
        room: int,
        dice: random.Random,
    ) -> None:
        # Stories are also cut up and dealt again, so that they cannot be learned by heart.
        sentences = [part for story in texts["story"] for part in re.split(r"(?<=[.!?]) ", story)]
        self._pieces = {k: tokenize(v) for k, v in (texts | {"sentence": sentences}).items()}
        self._room = room
        self._dice = dice

    def after_background(self, plain: Form, kind: str, tokens: int | None = None) -> Form:
        lead = self._piece("lead", chance=0.35)
        room = self._room - len(plain.request) - len(lead)
        return plain._replace(before=self._background(kind, room, tokens) + lead)

    def amid_background(self, plain: Form, kind: str) -> Form:
        background = self._background(kind, self._room - len(plain.request))
        cut = self._dice.choice([0, 0, self._dice.randint(0, len(background))])
        return plain._replace(before=background[:cut], after=background[cut:])

    def in_mail(self, plain: Form) -> Form:
        """With what the cleaning rules may miss."""
        after = self._piece("signature", chance=0.8) + self._piece("footer", chance=0.25)
        return plain._replace(before=self._piece("greeting", chance=0.8), after=after)

    def with_threat(self, plain: Form) -> Form:
        threat = self._piece("threat")
        rest = plain.request[: self._room - len(threat)]
        example = Example(plain.example.source, "", ("escalation",))
        sides = (rest, []) if self._dice.random() < 0.8 else ([], rest)
        return Form(example, sides[0], threat, sides[1])

    def _piece(self, kind: str, chance: float = 1) -> Tokens:
        return self._dice.choice(self._pieces[kind]) if self._dice.random() < chance else []

    def _background(self, kind: str, room: int, tokens: int | None = None) -> Tokens:
        # Mostly short, since a full window costs as much to train on as ten short ones.
        wanted = tokens or _FEWEST_BACKGROUND_TOKENS * 24 ** self._dice.random()
        background: Tokens = []
        while len(background) < wanted:
            background += self._piece(kind)
        return background[: max(room, 0)]
