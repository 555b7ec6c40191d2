"""Notice a flag that takes one value and is given several. The last still wins."""

import argparse
from collections.abc import Iterator
from typing import Any

_GIVEN = "given:"  # before a flag's `dest`, in the namespace: each use of it, by its value


class Parser(argparse.ArgumentParser):
    """argparse makes its subparsers of this class too."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for action in (None, "store"):
            self.register("action", action, _Store)


class _Store(argparse.Action):
    is_secret = False

    def __call__(self, _: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, value)
        _note(namespace, self.dest, f"{flag} {'(hidden)' if self.is_secret else value}")


class StoreSecret(_Store):
    is_secret = True


class Switch(argparse.BooleanOptionalAction):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        super().__call__(parser, namespace, value, flag)
        _note(namespace, self.dest, str(flag))


def repeat_warnings(args: argparse.Namespace) -> Iterator[str]:
    for name, uses in vars(args).items():
        if name.startswith(_GIVEN) and len(uses) > 1:
            *earlier, last = uses.values()
            yield f"{last} overrules {' and '.join(earlier)}: the flag takes one value."


def _note(namespace: argparse.Namespace, dest: str, spelled: str) -> None:
    uses, value = vars(namespace).setdefault(_GIVEN + dest, {}), repr(getattr(namespace, dest))
    uses.pop(value, None)
    uses[value] = spelled
