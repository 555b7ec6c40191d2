"""How settings and commands' options are declared, and how a raw value becomes a typed one.

A setting is a flag, a variable and a key in the config file. An option belongs to one command, and
is a flag only. Both are keywords in the Python API. Each is a dataclass's field: its annotation
says what it takes, and the docstring under it is its help.
"""

import ast
import dataclasses
import difflib
import inspect
import itertools
import json
import math
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import MISSING, dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from worker.errors import UsageError

ENV_PREFIX = "TICKET_WORKER_"
REQUIRED: Any = MISSING  # the default of a field that has none
_TRUTH = {"true": True, "1": True, "yes": True, "on": True}
_TRUTH |= {"false": False, "0": False, "no": False, "off": False}

T = TypeVar("T")
Parser = Callable[[Any], Any]  # of one item; raises ValueError with the remedy


class Form:
    """In an `Annotated` type, any of a `Setting`'s details. A later one overrides."""

    def __init__(self, metavar: str = "", parse: Parser | None = None, **details: Any) -> None:
        given = {"metavar": metavar, "parse": parse}
        self.details = details | {name: value for name, value in given.items() if value}


POSITIONAL = Form(positional=True)
DERIVED = Form()  # marks a field that is no setting, since it follows from others


def between(minimum: float, maximum: float) -> Form:
    return Form(minimum=minimum, maximum=maximum)


def at_least(minimum: float) -> Form:
    return Form(minimum=minimum)


def secret(default: T) -> T:
    """For a setting whose value is never shown."""
    return dataclasses.field(default=default, repr=False)


def matching(pattern: str, expected: str) -> Parser:
    """A parser that gives the pattern's groups, or the whole text if it has none."""

    def parse(raw: object) -> Any:
        if isinstance(raw, str) and (found := re.fullmatch(pattern, raw)):
            return found.groups() or raw
        raise ValueError(f"expected {expected}, got {raw!r}")

    return parse


@dataclass(frozen=True)
class Setting:
    group: type
    name: str
    default: Any
    secret: bool
    item_type: Any
    repeatable: bool = False  # as any `tuple[X, ...]` is
    text: str | None = None  # in place of a docstring: help that is shared or computed
    metavar: str | None = None
    short_flag: str | None = None
    minimum: float | None = None
    maximum: float | None = None
    parse: Parser | None = None
    separator: str = ","  # between the items of a repeatable setting in its variable
    merged: bool = False  # KEY=VALUE items, of which a later source replaces only those it names
    holds_tables: bool = False  # so a TOML table is one item, and not KEY=VALUE items
    positional: bool = False
    required: bool = False  # on the command line, though Python has a default

    @property
    def help(self) -> str:
        """Slow at first, since it reads the source."""
        found = _docstrings(self.group.__module__)
        places = ((owner.__name__, self.name) for owner in self.group.__mro__)
        return self.text or next(found[place] for place in places if place in found)

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return ENV_PREFIX + self.name.upper()

    @property
    def choices(self) -> tuple[str, ...]:
        is_literal = typing.get_origin(self.item_type) is Literal
        return typing.get_args(self.item_type) if is_literal else ()

    @property
    def shown_default(self) -> str:
        if self.default in (None, REQUIRED):
            return ""
        if self.repeatable:
            return ", ".join(self.default)
        return str(self.default).lower() if self.item_type is bool else str(self.default)

    def convert(self, raw: Any, origin: str | None = None) -> Any:
        """The typed value. `origin` says where the user wrote it, if not as a flag or keyword."""
        try:
            if not self.repeatable:
                return self._convert_item(raw)
            items = tuple(map(self._convert_item, self._items(raw, origin == self.variable)))
            if self.default and not items:
                raise ValueError("expected at least one")
            return items
        except ValueError as error:
            name = self.name.upper() if self.positional else self.flag
            raise UsageError(f"{origin or name}: {error}") from None

    def _items(self, raw: Any, is_variable: bool) -> Iterable[Any]:
        """A string is one item, commas and all. A variable has no other way to hold several."""
        if isinstance(raw, dict) and not self.holds_tables:
            return _flatten(raw)
        if not is_variable:
            return raw if isinstance(raw, list | tuple) else [raw]
        if raw.lstrip().startswith("["):
            return list(json.loads(raw))
        return filter(None, map(str.strip, raw.split(self.separator)))

    def _convert_item(self, raw: Any) -> Any:
        raw = os.fspath(raw) if isinstance(raw, os.PathLike) else raw
        if self.parse:
            return self.parse(raw)
        if self.item_type is bool:
            if str(raw).lower() not in _TRUTH:
                raise ValueError(f"expected true or false, got {raw!r}")
            return _TRUTH[str(raw).lower()]
        if self.item_type in (int, float):
            return self._convert_number(raw)
        if not isinstance(raw, str) or not raw:
            raise ValueError("expected some text")
        if self.choices and raw not in self.choices:
            raise ValueError(f"expected one of {', '.join(self.choices)}, got {raw!r}")
        return raw

    def _convert_number(self, raw: Any) -> float:
        try:
            number: float = self.item_type(str(raw))
            if not math.isfinite(number):
                raise ValueError
        except (ValueError, OverflowError):
            kind = "a whole number" if self.item_type is int else "a number"
            raise ValueError(f"expected {kind}, got {raw!r}") from None
        low, high = self.minimum, self.maximum
        if (low is not None and number < low) or (high is not None and number > high):
            wanted = f"at least {low}" if high is None else f"{low} to {high}"
            raise ValueError(f"expected {wanted}, got {number}")
        return number


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """A TOML table as KEY=VALUE items. TOML nests dotted keys, so join them again."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
            continue
        for item in value if isinstance(value, list) else [value]:
            yield f"{prefix}{key}={str(item).lower() if isinstance(item, bool) else item}"


@cache
def _docstrings(module: str) -> dict[tuple[str, str], str]:
    """By class and field."""
    found, tree = {}, ast.parse(inspect.getsource(sys.modules[module]))
    for group in (node for node in tree.body if isinstance(node, ast.ClassDef)):
        for pair in itertools.pairwise(group.body):
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    found[group.name, name] = " ".join(text.split())
    return found


def settings_of(group: type) -> dict[str, Setting]:
    return {
        field.name: Setting(
            group, field.name, field.default, not field.repr, **_details(field.type)
        )
        for field in dataclasses.fields(group)
        if DERIVED not in typing.get_args(field.type)
    }


def _details(kind: Any) -> dict[str, Any]:
    """What an annotation says. Of a union, the first member counts."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return _details(parts[0]) | {k: v for form in parts[1:] for k, v in form.details.items()}
    if origin is tuple and ... in parts:
        return _details(parts[0]) | {"repeatable": True}
    return _details(parts[0]) if origin in (types.UnionType, typing.Union) else {"item_type": kind}


def converted(given: Mapping[str, Any], known: Mapping[str, Setting]) -> dict[str, Any]:
    """The typed values of flags or keywords. None counts as not given."""
    if unknown := given.keys() - known:
        raise unknown_setting(min(unknown), known)
    return {name: known[name].convert(raw) for name, raw in given.items() if raw is not None}


def unknown_setting(name: str, known: Iterable[str], place: str = "") -> UsageError:
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.7)
    hint = f"Did you mean {close[0]}?" if close else "The command's --help lists its settings."
    return UsageError(f"Unknown setting {name}{place}. {hint}")


@typing.dataclass_transform(kw_only_default=True, frozen_default=True)
class Options:
    """One command's options, as a dataclass. Its docstring is the summary, and then examples."""

    settings: ClassVar[tuple[str, ...]] = ()  # those that the command takes too

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True, eq=False)(cls)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """From flags or keywords. A default in text is read like them, so it may be an age."""
        known = settings_of(cls)
        defaults = {name: s.default for name, s in known.items() if isinstance(s.default, str)}
        return cls(**converted(defaults, known) | converted(given, known))
