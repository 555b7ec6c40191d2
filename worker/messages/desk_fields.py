"""A field of the help desk's tickets: its value for a label, and whether it is free to set."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from worker.config.settings import DeskSettings, desk_value
from worker.errors import RefusalError, UsageError
from worker.messages.labels import Answers
from worker.messages.names import fields_found

_ABSENT: Any = object()
_EMPTY: tuple[Any, ...] = (_ABSENT, None, "", [], {})
_ROOTS = {"zendesk": "ticket", "jira": "fields"}
_ID_SUFFIX = re.compile(r"(?:^id|_ids?|(?<=[a-z])Ids?)$")
_NUMBERED_IN_FRESHDESK = ("priority", "status", "source")
_OBJECTS_IN_JIRA = ("priority", "components")
_NAMES = ("id", "name", "value", "key")  # of an object that stands for a choice


class DeskField:
    def __init__(self, settings: DeskSettings, path: str, head: str) -> None:
        self.path, self.head, self._desk = path, head, settings.desk
        self.is_seen = False  # on any ticket, which shows that the path is right
        root, steps = _ROOTS.get(settings.desk or ""), path.split(".")
        self.steps = [root, *steps] if root and steps[0] != root else steps
        self.values = settings.values_by_label(path, head)
        self._is_only_head = all(other == head for _, other in settings.set)
        is_numbered = settings.desk == "freshdesk" and path in _NUMBERED_IN_FRESHDESK
        self.takes_ids = is_numbered or bool(_ID_SUFFIX.search(steps[-1]))
        self._unset = list(map(desk_value, settings.of_field(settings.unset_value, path, head)))
        # Unless it names its field, it is for the first.
        is_first, own = (path, head) == settings.set[0], (f"{path}:", f"{head}:")
        chosen = [text for text in settings.review_value if is_first or text.startswith(own)]
        self._for_review = list(settings.of_field(chosen, path, head))[-1:]

    def expect(self, classes: Collection[str]) -> None:
        """Raises UsageError if the desk could not take one of these."""
        own = self.values if self._is_only_head else classes
        self.takes_ids |= any(type(self.values.get(name)) is int for name in own)
        if missing := self._unmapped(sorted(classes)):
            raise UsageError(
                f"{self.path} takes IDs, and --map has none for {', '.join(missing)}. Add --map "
                f"{missing[0]}=ID, or --map {missing[0]}= to leave such tickets alone. If the "
                "workers' model has other classes, name it with --model."
            )

    def values_for(self, label: Answers) -> list[Any]:
        classes = self._for_review if label.needs_review else label.classes().get(self.head)
        if classes is None or (not label.needs_review and self._unmapped(classes)):
            raise RefusalError("desk_unmapped", f"No value for {self.path}; check --set and --map.")
        is_typed = self.takes_ids or label.needs_review
        values = (self.values.get(name, desk_value(name) if is_typed else name) for name in classes)
        return [value for value in values if value not in _EMPTY]

    def read(self, ticket: dict[str, Any], *, must_show: bool = False) -> Any:
        """Some APIs leave an empty field out. But a wrong path would hide a person's choice."""
        try:
            found = _find(ticket, self.steps)
        except LookupError:
            found, must_show = _ABSENT, True
        self.is_seen |= found is not _ABSENT
        if not self.is_seen and (must_show or self._desk or self._is_at_another_depth(ticket)):
            raise UsageError(
                f"--set {self.path}: the desk's ticket shows no such field. A custom field in a "
                f"list goes by its ID, as in custom_fields.42. It has: {fields_found(ticket)}."
            )
        if found is _ABSENT and (must_show or self._desk):
            raise RefusalError("desk_refused", f"The ticket has no field {self.path}.")
        return found

    def offer(self, values: list[Any], ticket: dict[str, Any], update: dict[str, Any]) -> str:
        """Adds a free field to `update`, in the form that it has in `ticket`. Gives the outcome."""
        current = self.read(ticket)
        if _holds(current, values[0]) or _holds(current, values):
            return "unchanged"
        if current not in _EMPTY and not any(_holds(current, value) for value in self._unset):
            return "kept"
        values = [self._typed(value, current) for value in values]
        is_list = isinstance(current, list) and not isinstance(values[0], list)
        value = values if is_list else values[0]
        for depth, step in enumerate(self.steps[:-1], start=1):
            if isinstance(_find(ticket, self.steps[:depth]), list):
                entry = {"id": desk_value(self.steps[depth]), "value": value}
                update.setdefault(step, []).append(entry)
                return "set"
            update = update.setdefault(step, {})
        update[self.steps[-1]] = value
        return "set"

    def _unmapped(self, classes: Sequence[str]) -> list[str]:
        """A model that was trained on IDs needs no map."""
        return [c for c in classes if self.takes_ids and not (c in self.values or c.isdecimal())]

    def _typed(self, value: Any, current: Any) -> Any:
        is_jira, is_number = self._desk == "jira", type(value) is int
        if is_jira and self.steps[-1] in _OBJECTS_IN_JIRA and not isinstance(value, dict | list):
            return {"id" if is_number else "name": str(value)}
        is_text = (is_jira and self.steps[-1] in _NAMES) or (current and isinstance(current, str))
        return str(value) if is_number and is_text else value

    def _is_at_another_depth(self, ticket: dict[str, Any]) -> bool:
        """As with `group` for `ticket.group`, or the reverse."""
        first, second, *_ = *self.steps, None
        inner = [] if "id" in ticket else [v for v in ticket.values() if isinstance(v, dict)]
        has_extra_step = first not in ticket and second in ticket and second != "id"
        return has_extra_step or any(_find(one, self.steps[:1]) is not _ABSENT for one in inner)


def desk_fields(settings: DeskSettings) -> list[DeskField]:
    fields = [DeskField(settings, path, head) for path, head in settings.set]
    if not fields:
        raise UsageError("Name a field to set, as in --set group_id=label.")
    for field in fields:
        if sum(other.steps[: len(field.steps)] == field.steps for other in fields) > 1:
            raise UsageError(f"--set names {field.path}, or a part of it, twice.")
    return fields


def _find(node: Any, steps: Sequence[str]) -> Any:
    """Where the ticket has the field in another form, that counts too."""
    for depth, step in enumerate(steps):
        if isinstance(node, list):  # custom fields, which go by their IDs
            node = {str(f.get("id")): f.get("value") for f in node if isinstance(f, dict)}[step]
        elif not isinstance(node, dict) or (depth and step in _NAMES and step not in node):
            break
        else:  # many APIs take `group_id`, and give back `group`
            node = node.get(step, node.get(_ID_SUFFIX.sub("", step), _ABSENT))
    return node


def _holds(current: Any, value: Any) -> bool:
    """Whether they mean the same: 7, "7", [7] and {"id": 7, "name": "Billing"} all hold 7."""
    if isinstance(current, list):
        values = value if isinstance(value, list) else [value]
        return len(current) == len(values) and all(map(_holds, current, values))
    if isinstance(current, dict) and isinstance(value, dict):
        return all(_holds(current.get(key), value[key]) for key in value)
    if isinstance(current, dict):
        return any(_holds(current[name], value) for name in _NAMES if name in current)
    return current is not None and str(current) == str(value)
