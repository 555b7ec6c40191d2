"""A help desk: its HTTP API, and the fields of its tickets that labels may set."""

import base64
import logging
import re
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import httpx2
from dateutil.parser import parse as parse_date

from worker.config.settings import DeskSettings, desk_value
from worker.errors import RefusalError, StopError, UsageError
from worker.kafka.client.config import keep_secret, redact
from worker.messages.labels import Answers
from worker.messages.names import fields_found

_log = logging.getLogger("worker")
_TICKET_PATHS = {
    "zendesk": "/api/v2/tickets/{id}",
    "freshdesk": "/api/v2/tickets/{id}",
    "jira": "/rest/api/2/issue/{id}",  # Cloud and Data Center both have version 2
}
# These state the whole account's requests a minute, which its other programs need too.
_LIMIT_HEADERS = {"zendesk": "x-rate-limit", "freshdesk": "x-ratelimit-total"}
_OUR_SHARE = 0.5
_HOURLY_FROM = 3000  # Freshdesk's older plans state an hour's requests under the same name
_TIMEOUT_S, _LONGEST_WAIT_S, _LONGEST_GAP_S = 15, 3600, 2
# A proxy that compresses also weakens the ETag.
_HEADERS = {"Accept": "application/json", "Accept-Encoding": "identity"}


@dataclass
class DeskError(Exception):
    """The desk's own words are left out, since they may quote the ticket or the token."""

    method: str
    status: int  # 0 for no answer
    cause: str
    names_a_wait: bool = False


class DeskTicket(NamedTuple):
    url: str
    fields: dict[str, Any]
    headers: httpx2.Headers


class DeskClient:
    """Redirects are never followed, so the token goes to --url and nowhere else."""

    def __init__(self, settings: DeskSettings) -> None:
        self.ready_s = 0.0  # no ticket may be read before this monotonic time
        self.has_answered = False
        self._refused_etag: tuple[str, str] | None = None  # with its URL
        self._is_strict = False
        self._settings, self._template, self._token = settings, _url(settings), _token(settings)
        self._sign_in = _sign_in_headers(settings, self._token)
        self._per_minute, self._gap_s = settings.requests_per_minute, 0.0
        try:
            self._address = httpx2.URL(self._template)
            is_tls = self._address.scheme == "https"  # of plain HTTP, a proxy would see the token
            self.http = httpx2.Client(headers=_HEADERS, timeout=_TIMEOUT_S, trust_env=is_tls)
        except (ImportError, ValueError, OSError, httpx2.InvalidURL):
            raise UsageError("Cannot use --url, HTTPS_PROXY or SSL_CERT_FILE as set.") from None
        if (self._address.port or 0) > 0xFFFF:
            raise UsageError("The port in --url is over 65535.")
        self.host = self._address.netloc.decode()
        if self._token and not is_tls:
            _log.warning("The desk's token goes unencrypted to %s. Prefer https.", self.host)

    def read(self, ticket_id: str) -> DeskTicket:
        # Servers resolve dots even when they are escaped, and `update_many` is a Zendesk endpoint.
        form = r"[\w-]*\d" if self._settings.desk else r"(?s)(?!\.\.?$).+"
        if len(ticket_id) > 1000 or not re.fullmatch(form, ticket_id):
            raise RefusalError("desk_invalid_id", "The ID cannot be a ticket's in the desk's URL.")
        url = self._template.replace("{id}", quote(ticket_id, safe=""))
        response = self._signed_in("GET", url, None, {})
        return DeskTicket(url, _json_object(response), response.headers)

    def is_gone(self, ticket: dict[str, Any]) -> bool:
        """Zendesk and Freshdesk still show tickets that can no longer be changed."""
        if self._settings.desk == "zendesk":
            return ticket.get("ticket", {}).get("status") in ("closed", "deleted")
        return self._settings.desk == "freshdesk" and any(map(ticket.get, ("deleted", "spam")))

    def write(self, ticket: DeskTicket, update: dict[str, Any]) -> None:
        """Only if the ticket is still as it was read, where the desk can check that."""
        conditions, desk, etag = {}, self._settings.desk, ticket.headers.get("etag", "")
        # OData takes a weak ETag. A strict server refuses it though the ticket is as it was.
        self._is_strict |= self._refused_etag == (ticket.url, etag)
        is_useless = self._is_strict and etag.startswith("W/")
        if desk == "zendesk":
            stamp = ticket.fields["ticket"].get("updated_at")
            update = {"ticket": update["ticket"] | {"safe_update": True, "updated_stamp": stamp}}
        elif not desk and re.fullmatch(r"[ -~]+", etag) and not is_useless:
            conditions["If-Match"] = etag
        elif not desk and (modified := ticket.headers.get("last-modified")):
            conditions["If-Unmodified-Since"] = modified
        time.sleep(self._gap_s)
        self._gap_s *= 0.99
        try:
            self._signed_in(self._settings.method, ticket.url, update, conditions)
        except DeskError as error:
            if error.status == 412:
                self._refused_etag = ticket.url, etag
            raise

    def space_out(self) -> None:
        """For a desk that never lets a write follow its read at once."""
        self._gap_s = min(2 * self._gap_s + 0.05, _LONGEST_GAP_S)

    def _signed_in(self, method: str, url: str, body: Any, own: dict[str, str]) -> httpx2.Response:
        may_have_expired = self._settings.desk_client_id and self._sign_in
        try:
            if self._settings.desk_client_id and not self._sign_in:
                self._sign_in = self._oauth_headers()
            return self._send(method, url, body, self._sign_in | own)
        except DeskError as error:
            if error.status != 401:
                raise
        if not may_have_expired:
            raise StopError(
                f"The desk at {self.host} refused the credentials. Check --desk-token-file or "
                "TICKET_WORKER_DESK_TOKEN, and --desk-user, --desk-header or --desk-client-id."
            )
        self._sign_in = {}
        return self._signed_in(method, url, body, own)

    def _oauth_headers(self) -> dict[str, str]:
        grant = {"grant_type": "client_credentials", "scope": "read tickets:write"}
        client = {"client_id": self._settings.desk_client_id, "client_secret": self._token}
        try:
            answer = self._send("POST", self._address.join("/oauth/tokens"), grant | client, {})
        except DeskError as error:
            error.status = 401 if error.status in (400, 403, 404) else error.status
            raise
        keep_secret(access_token := str(_json_object(answer).get("access_token")))
        return {"Authorization": f"Bearer {access_token}"}

    def _send(self, method: str, url: Any, body: Any, headers: dict[str, str]) -> httpx2.Response:
        interval_s = 60 / self._per_minute if self._per_minute else 0
        self.ready_s = max(self.ready_s, time.monotonic()) + interval_s
        try:
            response = self.http.request(method, url, json=body, headers=headers)
        except httpx2.RequestError as error:
            # The message of a protocol error quotes what was sent or received.
            detail = f": {redact(str(error))}" if isinstance(error, httpx2.NetworkError) else ""
            raise DeskError(method, 0, type(error).__name__ + detail) from None
        self.has_answered = True
        status, names_a_wait = response.status_code, self._heed_limits(response.headers)
        # With an expired token, Jira answers as it would to a stranger: 404, or even 200.
        if re.search("_FAILED|_DENIED", response.headers.get("x-seraph-loginreason", "")):
            status = 401
        if status >= 300:
            raise DeskError(method, status, f"HTTP {status}", names_a_wait)
        return response

    def _heed_limits(self, headers: httpx2.Headers) -> bool:
        """Whether the desk said how long to wait."""
        with suppress(KeyError, ValueError):
            limit = float(headers[_LIMIT_HEADERS[self._settings.desk or ""]])
            if self._settings.desk == "freshdesk" and limit >= _HOURLY_FROM:
                limit /= 60 if float(headers["x-ratelimit-remaining"]) < 0.75 * limit else 1
            self._per_minute = self._settings.requests_per_minute or max(1, _OUR_SHARE * limit)
        until = headers.get("retry-after", "")
        for prefix in ("ratelimit", "x-ratelimit"):
            if headers.get(f"{prefix}-remaining") in ("0", "1"):  # a ticket takes two requests
                until = until or headers.get(f"{prefix}-reset", "")
        wait_s = min(_seconds_until(until), _LONGEST_WAIT_S) if until else 0
        self.ready_s = max(self.ready_s, time.monotonic() + wait_s)
        return wait_s > 0 and "retry-after" in headers


def _seconds_until(text: str) -> float:
    """From seconds, an epoch time or a date. Desks use all three."""
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text) - time.time() if float(text) > 1e9 else float(text)
    with suppress(ValueError, OverflowError):
        date = parse_date(text)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
    return 0


def _json_object(response: httpx2.Response) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(document := response.json(), dict):
            return document
    raise DeskError(response.request.method, response.status_code, "no JSON object")


def _url(settings: DeskSettings) -> str:
    """No error repeats --url, which may hold a secret."""
    url = settings.url or ""
    if settings.desk and "{id}" not in url:
        site = re.split(r"/api/v2|/rest/api|/agent\b|/browse\b|/a/", url)[0].rstrip("/")
        url = ("" if "://" in site else "https://") + site + _TICKET_PATHS[settings.desk]
    if not re.fullmatch(r"https?://[^/?#{}@]+/[^#]*\{id\}[^#]*", url):
        raise UsageError(
            "Give --url as 'https://host/tickets/{id}', or with --desk as "
            "https://acme.zendesk.com, with no user or password in it."
        )
    return url


def _token(settings: DeskSettings) -> str:
    token, path = settings.desk_token or "", settings.desk_token_file
    try:
        token = Path(path).expanduser().read_text("utf-8-sig", "replace") if path else token
    except OSError as error:  # the path stays out, in case it is the token itself
        raise UsageError(f"Cannot read --desk-token-file: {error.strerror}.") from None
    keep_secret(token := token.strip())
    if not (token.isascii() and token.isprintable()):
        raise UsageError("The desk's token must be one line of ASCII.")
    return token


def _sign_in_headers(settings: DeskSettings, token: str) -> dict[str, str]:
    desk, user, header = settings.desk, settings.desk_user, settings.desk_header
    ways = sum(map(bool, (user, header, settings.desk_client_id)))
    if ways > 1 or (settings.desk_client_id and desk != "zendesk"):
        raise UsageError("Give one of --desk-user, --desk-header and Zendesk's --desk-client-id.")
    if not token and (ways or desk):
        raise UsageError("Give the desk's token in --desk-token-file or TICKET_WORKER_DESK_TOKEN.")
    if header and not re.fullmatch(r"[A-Za-z0-9_-]+", header):
        raise UsageError("--desk-header takes only a header's name, such as X-Api-Key.")
    if not token or settings.desk_client_id:
        return {}
    if not user and desk != "freshdesk":
        return {header: token} if header else {"Authorization": f"Bearer {token}"}
    user = f"{str(user).removesuffix('/token')}/token" if desk == "zendesk" else user
    pair = f"{token}:X" if desk == "freshdesk" else f"{user}:{token}"
    return {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}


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
