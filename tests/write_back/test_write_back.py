import base64
import json
import random
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from ops.broker.broker import free_port
from tests.support.kafka import produce
from tests.support.rig import get, wait_until
from tests.support.schemas import check_dead_letter
from worker.cli import main
from worker.config.settings import DeskSettings
from worker.runtime.desk import DeskClient, DeskError

TOKEN = "s3cret-token"
SOON = {"Retry-After": "0.01"}


def outcomes(capsys):
    lines = [json.loads(line) for line in capsys.readouterr().err.splitlines() if line[0] == "{"]
    last = [line for line in lines if line["message"] == "Labels by outcome"][-1]
    return {name: count for name, count in last.items() if isinstance(count, int)}


def basic(pair):
    return "Basic " + base64.b64encode(pair.encode()).decode()


@pytest.fixture
def token(monkeypatch):
    monkeypatch.setenv("TICKET_WORKER_DESK_TOKEN", TOKEN)


def test_it_sets_only_free_fields_and_a_repeat_changes_nothing(desk, labels, capsys):
    desk.add("empty", "unsure", "relabelled", "deleted", "a/b?c#d", "ü 1")
    desk.add("default", queue="triage")
    desk.add("chosen", queue="sales")
    labels.send("relabelled", name="account")
    labels.send("empty", "default", "chosen", "gone", "relabelled", "deleted", "a/b?c#d", "ü 1")
    labels.send("unsure", needs_review=True)
    labels.send_raw(("deleted", None), ("junk", b"\xff"), ("ticket", b'{"id": "empty"}'))
    labels.send("..")

    assert labels.write_back("--unset-value=triage", "--dry-run") == 0
    shown = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert (desk.writes, labels.dead_letters(), labels.lag()) == ([], {}, 14)

    assert labels.write_back("--unset-value=triage") == 0
    ids = ["empty", "default", "relabelled", "a/b?c#d", "ü 1"]
    assert desk.writes == [(name, {"queue": "billing"}) for name in ids]
    assert desk.writes == [(line["id"], line["update"]) for line in shown]
    assert "/tickets/a%2Fb%3Fc%23d" in {request.path for request in desk.requests}
    once = dict.fromkeys(["kept", "gone", "needs_review", "tombstone", "refused"], 1)
    assert outcomes(capsys) == {"set": 5, "superseded": 2, "not_a_label": 2, **once}
    assert labels.dead_letters()[".."]["dlq.reason"] == b"desk_invalid_id"
    assert labels.lag() == 0

    labels.send("empty")
    labels.send("default", name="account")
    labels.send("unsure", needs_review=True)
    assert labels.write_back("--unset-value=triage", "--review-value=check") == 0
    assert desk.writes[5:] == [("unsure", {"queue": "check"})]
    assert outcomes(capsys) == {"unchanged": 1, "kept": 1, "set": 1}


def test_values_take_the_form_that_the_ticket_has(desk, labels):
    empty = {"tags": [], "code": "", "priority": {"id": 2, "name": "Normal"}}
    desk.tickets["1"] = {"ticket": empty | {"group_id": None}}
    desk.tickets["2"] = {"ticket": empty | {"group": {"id": 9}, "tags": ["vip"], "code": "x"}}
    labels.send(1, 2, labels=["billing", "returns"], heads={"urgency": {"label": "high"}})
    fields = ["group_id=label", "tags=label", "code=label", "priority_id=urgency"]
    maps = ["ticket.group_id:billing=7", "ticket.group_id:returns=8", "high=4"]
    maps += ['ticket.code:billing="007"']
    flags = [*(f"--set=ticket.{field}" for field in fields), *(f"--map={item}" for item in maps)]
    assert labels.write_back(*flags, "--unset-value=urgency:Normal", "--method=PATCH") == 0
    whole = {"group_id": 7, "tags": ["billing", "returns"], "code": "007", "priority_id": 4}
    assert desk.writes == [("1", {"ticket": whole}), ("2", {"ticket": {"priority_id": 4}})]
    assert {request.command for request in desk.requests} == {"GET", "PATCH"}


@pytest.mark.parametrize(("has_etags", "prefix"), [(True, ""), (True, "W/"), (False, "")])
def test_a_person_who_comes_between_the_read_and_the_write_wins(desk, labels, has_etags, prefix):
    def intercept(request):
        if request.command == "PUT":
            desk.tickets["1"]["queue"] = "sales"
            return None if has_etags else (429, SOON)
        return None

    desk.add(1)
    desk.has_etags, desk.etag_prefix, desk.intercept = has_etags, prefix, intercept
    labels.send(1)
    assert labels.write_back() == 0
    assert (desk.queues(), desk.writes) == ({"1": "sales"}, [])


def test_a_desk_that_matches_no_weak_etag_is_asked_once(desk, labels):
    desk.add(1, 2)
    desk.has_etags, desk.etag_prefix = True, "W/"
    desk.intercept = lambda request: "If-Match" in request.headers and (412, {})
    labels.send(1, 2)
    assert labels.write_back() == 0
    assert (len(desk.writes), sum("If-Match" in r.headers for r in desk.requests)) == (2, 1)


def test_a_record_that_is_no_label_replaces_none_and_stops_nothing(desk, labels, capsys):
    desk.add(1, 2, 3)
    labels.send(1, name="None")
    labels.send_raw(("1", "{"), *(("key", json.dumps({"id": n, "label": "a"})) for n in "23"))
    assert labels.write_back() == 0
    assert desk.queues() == {"1": "None", "2": "a", "3": "a"}
    labels.send_raw(("4", "{"))
    assert (labels.write_back(), labels.lag()) == (0, 0)
    labels.send_raw(*[("5", '{"id": "5", "text": "A ticket"}')] * 10)
    assert labels.write_back() == 1
    assert "is a label" in capsys.readouterr().err


def test_without_a_dead_letter_topic_it_stops_at_the_first_refusal(desk, labels, capsys):
    desk.add(1, 2, 3)
    desk.intercept = lambda request: request.body and request.id == "2" and (422, {})
    labels.send(1, 2, 3)
    assert labels.write_back(f"--dlq-topic={labels.topic}.absent") == 1
    assert "has no topic" in capsys.readouterr().err
    assert (len(desk.writes), labels.lag()) == (1, 2)


@pytest.mark.parametrize("form", ["%a, %d %b %Y %H:%M:%S GMT", "%a %b %d %H:%M:%S %Y"])
def test_retry_after_may_be_a_date_in_any_time_zone(desk, form, monkeypatch):
    client = DeskClient(DeskSettings(url=desk.url))
    date = time.strftime(form, time.gmtime(time.time() + 100))
    desk.intercept = lambda _: (429, {"Retry-After": date})
    with monkeypatch.context() as patch, client.http, pytest.raises(DeskError):
        patch.setenv("TZ", "JST-9")
        time.tzset()
        client.read("1")
    time.tzset()
    assert client.ready_s - time.monotonic() == pytest.approx(100, abs=20)


def test_an_hourly_freshdesk_plan_is_not_spent_in_minutes(desk):
    client = DeskClient(DeskSettings(desk="freshdesk", url=desk.address, desk_token=TOKEN))
    desk.add(1)
    desk.headers = {"X-RateLimit-Total": "3000.0", "X-RateLimit-Remaining": "2000.0"}
    with client.http:
        for _ in range(26):
            client.read("1")
    assert client.ready_s - time.monotonic() == pytest.approx(60, abs=20)


def test_it_waits_as_long_as_it_is_told_and_outlasts_faults(desk, labels):
    spent = {"RateLimit-Remaining": "0", "RateLimit-Reset": "0.3"}
    faults = [(429, {"Retry-After": "0.4"}), (503, {}), (0, {}), (429, spent), (500, SOON)]
    times = []

    def intercept(request):
        times.append(time.monotonic())
        return faults[len(times) - 1] if len(times) <= len(faults) else None

    desk.add(1)
    desk.intercept = intercept
    labels.send(1)
    assert labels.write_back() == 0
    assert desk.queues() == {"1": "billing"}
    assert times[1] - times[0] >= 0.4 and times[4] - times[3] >= 0.3


def test_a_desk_that_allows_no_two_requests_in_a_row_still_gets_its_writes(desk, labels):
    allowed_s = [0.0]

    def intercept(_):
        if time.monotonic() < allowed_s[0]:
            return 429, {"Retry-After": "0.1"}
        allowed_s[0] = time.monotonic() + 0.1
        return None

    desk.add(1, 2)
    desk.intercept = intercept
    labels.send(1, 2)
    assert labels.write_back() == 0
    assert desk.queues() == {"1": "billing", "2": "billing"}


def test_labels_that_arrive_during_a_long_wait_are_not_lost(desk, labels):
    desk.add(*range(5))
    desk.intercept = lambda _: len(desk.requests) == 1 and (503, {"Retry-After": "1.2"})
    labels.send(*range(5))
    assert labels.write_back() == 0
    assert [int(name) for name, _ in desk.writes] == [*range(5)]


def test_a_refused_ticket_is_a_dead_letter_that_is_never_replayed(desk, labels, capsys, token):
    refusals = {"1": 422, "3": 403, "5": 500, "7": 409}
    desk.add(*range(9))
    desk.intercept = lambda r: (
        r.body and r.id in refusals and (refusals[r.id], SOON if r.id in "57" else {})
    )
    labels.send(*range(9))
    assert labels.write_back("--log-level=debug") == 0
    letters = labels.dead_letters()
    assert [name for name, _ in desk.writes] == ["0", "2", "4", "6", "8"]
    assert letters.keys() == refusals.keys() and labels.lag() == 0
    for name, headers in letters.items():
        check_dead_letter(headers.items())
        assert f"HTTP {refusals[name]}" in headers["dlq.detail"].decode()
    written = capsys.readouterr().err + str(letters)
    assert "PRIVATE" not in written and TOKEN not in written

    replay = ["dlq", "replay", f"--brokers={labels.brokers}", f"--dlq-topic={labels.dlq}"]
    own = [f"--to={labels.topic}", f"--group={labels.group}", "--dry-run"]
    assert main([*replay, *own]) == 1
    assert "not a ticket" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, {}), "refused the credentials"),
        ((404, {"X-Seraph-LoginReason": "AUTHENTICATED_FAILED"}), "refused the credentials"),
        ((403, {}), "HTTP 403"),
        ((307, {"Location": "/elsewhere/1"}), "Redirects are not followed"),
        ((200, {}, b"<html>Sign in</html>"), "no JSON object"),
    ],
)
def test_lost_credentials_stop_it_at_the_first_label_not_taken(
    desk, labels, capsys, token, answer, message
):
    desk.add(1, 2, 3)
    desk.intercept = lambda _: desk.writes and answer
    labels.send(1, 2, 3)
    assert labels.write_back(f"--url={desk.url}?key={TOKEN}", "--log-level=debug") == 1
    errors = capsys.readouterr().err
    assert message in errors and TOKEN not in errors
    assert (labels.lag(), labels.dead_letters()) == (2, {})
    assert all(request.path.startswith("/tickets/") for request in desk.requests)


def test_forbidden_tickets_stop_it_only_while_no_other_can_be_written(desk, labels, capsys):
    desk.add(*range(5))
    desk.intercept = lambda request: request.body and request.id in "014" and (403, {})
    labels.send(0, 1)
    assert labels.write_back() == 1
    assert (labels.lag(), labels.dead_letters()) == (2, {})
    labels.send(2, 3)
    assert labels.write_back() == 0
    assert (list(labels.dead_letters()), len(desk.writes)) == (["0", "1"], 2)


def test_lost_rights_to_write_cost_three_dead_letters_and_then_stop_it(desk, labels):
    desk.add(*range(9))
    desk.intercept = lambda request: request.body and desk.writes and (403, {})
    labels.send(*range(9))
    assert labels.write_back() == 1
    assert (list(labels.dead_letters()), labels.lag()) == (["1", "2", "3"], 5)


def test_a_wrong_address_loses_no_label(desk, labels, capsys):
    labels.send(*range(6))
    assert labels.write_back() == 1
    assert "none of the tickets" in capsys.readouterr().err
    closed = f"--url=http://127.0.0.1:{free_port()}/{{id}}"
    assert labels.write_back(closed, "--connect-timeout-s=1") == 1
    assert "Cannot reach the desk. 127.0.0.1" in capsys.readouterr().err
    assert labels.lag() == 6


@pytest.mark.parametrize(
    ("ticket", "path"),
    [
        ({"ticket": {"queue": "sales"}}, "queue"),
        ({"queue": "sales"}, "ticket.queue"),
        ({"custom_fields": [{"id": 42, "value": "sales"}]}, "custom_fields.0.value"),
    ],
)
def test_a_path_that_misses_a_persons_choice_is_refused(desk, labels, capsys, ticket, path):
    desk.tickets["1"] = ticket
    labels.send(1)
    assert labels.write_back(f"--set={path}=label") == 2
    assert "no such field" in capsys.readouterr().err
    assert (desk.writes, labels.lag()) == ([], 1)


def test_a_field_that_the_desk_never_shows_stops_it(desk, labels):
    desk.add(1, 2)
    desk.intercept = lambda request: request.body and (200, {})
    labels.send(1, 2)
    assert labels.write_back("--set=typo=label") == 2
    assert labels.lag() == 2


def test_a_label_with_no_id_is_found_before_any_write(desk, labels, capsys):
    desk.add(1, 2)
    assert labels.write_back("--map=billing=7") == 2  # no label yet, so the default model's
    assert "none for account, complaint" in capsys.readouterr().err
    labels.send(1)
    labels.send(2, name="lost_card")
    for flags, message in [
        (["--map=billing=7"], "none for lost_card."),
        (["--set=group_id=label", "--model=builtin"], "none for account, billing"),
        (["--set=queue=urgency"], "no such head"),
        (["--model=./nope"], "does not exist"),
    ]:
        assert labels.write_back(*flags) == 2
        assert message in capsys.readouterr().err
    assert desk.requests == []
    assert labels.write_back("--map=billing=7", "--map=lost_card=") == 0
    assert desk.queues() == {"1": 7, "2": None}
    assert labels.write_back("--map=billing=7", "--map=lost_card=") == 0  # with none waiting


def test_the_first_label_is_checked_if_there_was_none_at_start(desk, labels, capsys):
    port = free_port()

    def send_once_ready():
        wait_until(lambda: get(port, "/readyz")[0] == 200)
        labels.send(1)

    with ThreadPoolExecutor() as pool:
        pool.submit(send_once_ready)
        flags = [f"--url={desk.url}", f"--http-port={port}", "--set=label=queue"]
        assert main(labels.command(*flags)) == 2
    assert "no such head" in capsys.readouterr().err
    assert (labels.lag(), labels.dead_letters()) == (1, {})


def test_start_from_and_a_proxy_in_the_environment(desk, labels, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("NO_PROXY", "")
    monkeypatch.delenv("no_proxy", raising=False)
    desk.add(1, 2)
    labels.send(1)
    assert labels.write_back("--start-from=latest") == 0
    labels.send(2)
    assert labels.write_back("--start-from=latest") == 0
    assert desk.queues() == {"1": None, "2": "billing"}


def test_https_needs_a_trusted_certificate(desk, labels, tmp_path, monkeypatch, capsys):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    desk.socket = context.wrap_socket(desk.socket, server_side=True)
    desk.add(1)
    labels.send(1)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    flags = [f"--url={desk.url.replace('http', 'https')}", "--connect-timeout-s=1"]
    assert labels.write_back(*flags) == 1
    assert "certificate verify failed" in capsys.readouterr().err
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    assert labels.write_back(*flags) == 0
    assert desk.queues() == {"1": "billing"}


def test_zendesk(desk, labels, token, capsys):
    issued, times = [], []

    def intercept(request):
        times.append(time.monotonic())
        if request.path == "/oauth/tokens":
            assert (request.body["client_id"], request.body["client_secret"]) == ("bot", TOKEN)
            issued.append(f"access-{len(issued)}")
            return 201, {}, {"access_token": issued[-1]}
        if request.headers["Authorization"] == "Bearer access-0" and request.body:
            return 401, {}  # it has expired
        return None

    stamp = "2027-01-02T10:00:00Z"
    for name, status in [("1", "new"), ("2", "closed")]:
        custom = [{"id": 41, "value": "kept"}, {"id": 42, "value": None}]
        ticket = {"status": status, "group_id": None, "updated_at": stamp, "custom_fields": custom}
        desk.tickets[name] = {"ticket": ticket}
    desk.intercept, desk.headers = intercept, {"X-Rate-Limit": "700"}
    labels.send(1, 2, "update_many")
    zendesk = ["--desk=zendesk", f"--url={desk.address}", "--map=group_id:billing=7"]
    zendesk += ["--set=group_id=label", "--set=ticket.custom_fields.42=label"]
    assert labels.write_back(*zendesk, "--desk-client-id=bot") == 0
    update = {"group_id": 7, "custom_fields": [{"id": 42, "value": "billing"}]}
    assert desk.writes == [
        ("1", {"ticket": update | {"safe_update": True, "updated_stamp": stamp}})
    ]
    assert desk.requests[-1].path == "/api/v2/tickets/2"
    assert desk.requests[-1].headers["Authorization"] == "Bearer access-1"
    assert times[-1] - times[1] >= 2 * 60 / 350
    assert outcomes(capsys) == {"set": 1, "gone": 1, "refused": 1}

    labels.send(1)
    assert labels.write_back(*zendesk, "--desk-user=bot@example.com") == 0
    assert desk.requests[-1].headers["Authorization"] == basic(f"bot@example.com/token:{TOKEN}")


def test_jira(desk, labels, tmp_path):
    fields = {"components": [], "priority": {"id": "3", "name": "Medium"}, "customfield_1": None}
    desk.tickets["SD-1"] = {"key": "SD-1", "fields": fields}
    labels.send("SD-1", heads={"urgency": {"label": "high"}})
    (tmp_path / "token").write_text(TOKEN + "\r\n")
    flags = ["--desk=jira", f"--url={desk.address}/browse/SD-7", "--desk-user=bot@example.com"]
    flags += ["--set=components=label", "--set=priority=urgency", "--set=customfield_1.value=label"]
    flags += ["--map=high=2", "--unset-value=Medium", f"--desk-token-file={tmp_path}/token"]
    assert labels.write_back(*flags) == 0
    update = {"components": [{"name": "billing"}], "priority": {"id": "2"}}
    assert desk.writes == [("SD-1", {"fields": update | {"customfield_1": {"value": "billing"}}})]
    assert desk.requests[-1].path == "/rest/api/2/issue/SD-1"
    assert desk.requests[-1].headers["Authorization"] == basic(f"bot@example.com:{TOKEN}")


def test_freshdesk(desk, labels, token):
    desk.tickets["1"] = {"priority": 1, "custom_fields": {"cf_topic": None, "cf_plan": "gold"}}
    desk.tickets["2"] = {"priority": 1, "custom_fields": {"cf_topic": None}, "spam": True}
    labels.send(1, 2, heads={"urgency": {"label": "high"}})
    flags = ["--desk=freshdesk", f"--url={desk.address}/", "--unset-value=priority:1"]
    flags += ["--set=custom_fields.cf_topic=label", "--set=priority=urgency", "--map=high=3"]
    assert labels.write_back(*flags) == 0
    assert desk.writes == [("1", {"custom_fields": {"cf_topic": "billing"}, "priority": 3})]
    assert desk.requests[-1].headers["Authorization"] == basic(f"{TOKEN}:X")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--url=http://127.0.0.1/tickets"], "{id}"),
        (["--url=http://{id}.invalid/{id}"], "{id}"),
        ([f"--url=http://bot:{TOKEN}@127.0.0.1/{{id}}"], "no user or password"),
        (["--desk=zendesk"], "TICKET_WORKER_DESK_TOKEN"),
        ([f"--desk-token={TOKEN}"], "does not take --desk-token"),
        ([f"--desk-token-file={TOKEN}"], "Cannot read --desk-token-file"),
        (["--url=http://127.0.0.1:99999/{id}"], "port"),
        (["--set=queue"], "PATH=label"),
        (["--set=queue.name=label"], "twice"),
        (["--map=billing=1,account=2"], "one LABEL=VALUE"),
        (["--map=billing=1", "--map=billing=2"], "two values"),
        (["--method=DELETE"], "PUT, PATCH, POST"),
    ],
)
def test_a_wrong_call_is_named(capsys, flags, message):
    usual = ["--brokers=127.0.0.1:1", "--url=http://127.0.0.1:1/{id}", "--set=queue=label"]
    assert main(["write-back", *usual, *flags]) == 2
    errors = capsys.readouterr().err
    assert message in errors and TOKEN not in errors


def test_kills_and_rebalances_lose_no_label_and_overwrite_nobody(desk, labels):
    rng, count, expected = random.Random(0), 400, {}
    for n in range(count):
        desk.add(n, queue="sales" if n % 10 == 0 else None)
        expected[str(n)] = "sales" if n % 10 == 0 else None if n % 37 == 0 else f"class-{n % 3}"
    records = [
        (str(n), json.dumps({"id": str(n), "label": f"class-{n % 3}"})) for n in range(count)
    ]
    produce(labels.brokers, labels.topic, records)
    processes, kill_at = [], [60, 200]

    def intercept(request):
        time.sleep(0.004)
        if request.body and kill_at and len(desk.writes) >= kill_at[0]:
            del kill_at[0]
            processes.pop(0).kill()  # with a write in flight
        if rng.random() < 0.05:
            return rng.choice([429, 500, 503, 0]), SOON
        if request.body and int(request.id) % 37 == 0:
            return 422, {}
        if request.body and int(request.id) % 23 == 0:
            desk.tickets[request.id]["queue"] = expected[request.id] = "moved"
        return None

    desk.has_etags, desk.intercept = True, intercept
    session = ["-Xsession.timeout.ms=3000", f"--url={desk.url}"]
    ports = [free_port() for _ in range(3)]
    for port in ports:
        command = labels.command(*session, f"--http-port={port}")
        processes.append(subprocess.Popen([sys.executable, "-m", "worker", *command]))
    started = list(processes)
    try:
        wait_until(lambda: not kill_at and labels.lag() == 0)
        assert get(ports[-1], "/readyz")[0] == 200
        assert 'write_back_labels_total{outcome="set"}' in get(ports[-1], "/metrics")[1]
        started[-1].terminate()
        assert [process.wait(30) for process in started] == [-9, -9, 0]
    finally:
        for process in started:
            process.kill()
    assert desk.queues() == expected
    assert len(desk.writes) == len({name for name, _ in desk.writes})
    assert labels.dead_letters().keys() == {name for name in expected if expected[name] is None}
