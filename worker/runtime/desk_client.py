"""A help desk's HTTP API: its addresses, sign-in, conditional update and rate limit."""

import base64
import logging
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import httpx2
from dateutil.parser import parse as parse_date

from worker.config.settings import DeskSettings
from worker.errors import RefusalError, StopError, UsageError
from worker.kafka.client.config import keep_secret, redact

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
