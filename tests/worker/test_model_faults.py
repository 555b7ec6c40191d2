"""Tickets and devices that break the model, on real Kafka."""

import signal
import threading

import pytest

from ops.broker.broker import free_port
from tests.support.fake_model import FakeModel
from tests.support.rig import GUARANTEES, get, ticket, tickets, wait_until
from worker.errors import SlowDownError, StopError

SHORT_SESSION = ["heartbeat.interval.ms=100", "session.timeout.ms=1500"]


@pytest.mark.parametrize(("text", "attempts"), [("RAISE", "7"), ("UNTOKENIZABLE", "0")])
def test_only_the_guilty_ticket_is_dead_lettered(rig, caplog, text, attempts):
    sound = [ticket(n) for n in range(15)]
    rig.send([*sound[:7], ticket("guilty", text), *sound[7:]])
    rig.drain(FakeModel(max_wait_ms=1000))
    rig.assert_labelled_once(sound)
    (letter,) = rig.dead_letters()
    facts = [letter[f"dlq.{name}"] for name in ("id", "stage", "reason", "attempts")]
    # Batches of 16, 8, 4 and 2, then three times alone.
    assert facts == ["guilty", "failed", "inference_failed", attempts]
    logged = str([vars(record) for record in caplog.records]) + letter["dlq.detail"]
    assert "private" not in logged
    assert text not in logged


def test_running_out_of_memory_lowers_the_budget_and_blames_only_what_fails_alone(rig):
    model, sound = FakeModel(), tickets(200)
    model.memory_tokens = 300
    rig.send([*sound, ticket("huge", "word " * 400)])
    worker = rig.start(model)
    wait_until(lambda: rig.lag() == 0)
    rig.assert_labelled_once(sound)
    assert [letter["dlq.id"] for letter in rig.dead_letters()] == ["huge"]
    wait_until(lambda: worker.total("max_batch_tokens") < 1024)
    model.memory_tokens = float("inf")
    rig.send(tickets(3000))
    worker.wait_for("max_batch_tokens", 2048)


@pytest.mark.parametrize("guarantee", GUARANTEES)
def test_a_broken_device_stops_the_worker_and_blames_no_ticket(rig, guarantee):
    model = FakeModel()
    model.broken = True
    rig.send(tickets(20))
    for _ in range(6):  # enough to blame a ticket, if these stops counted against it
        assert "known-good" in str(rig.start(model, guarantee=guarantee).ended())
    assert (rig.dead_letters(), rig.output(), rig.lag()) == ([], [], 20)


def test_memory_that_another_batch_holds_is_not_a_tickets_fault(rig):
    class OneAtATime(FakeModel):
        memory = threading.Lock()

        def predict(self, batch):
            if not self.memory.acquire(blocking=False):
                raise SlowDownError
            try:
                return super().predict(batch)
            finally:
                self.memory.release()

        def probe(self):
            pass

    rig.send(tickets(10))
    worker = rig.drain(OneAtATime(seconds_per_batch=0.05, max_batch_size=1))
    assert worker.total("batch_failures_total", kind="out_of_memory") > 0
    rig.assert_labelled_once(tickets(10))


def test_a_tokenizer_that_hangs_stops_the_worker(rig):
    rig.send([ticket(0, "STALL")])
    worker = rig.start(inference_timeout_s=1, drain_timeout_s=2)
    assert "--inference-timeout-s" in str(worker.ended())


def test_a_flood_of_dead_letters_stops_the_worker_and_loses_nothing(rig):
    rig.send([*tickets(100), *[b"junk"] * 400])
    error = rig.start(max_dead_letter_share=0.2).ended()
    assert isinstance(error, StopError)
    assert "--max-dead-letter-share" in str(error)
    assert len(rig.dead_letters()) < 400
    rig.drain()
    assert len({letter["dlq.offset"] for letter in rig.dead_letters()}) == 400
    assert len(rig.label_counts()) == 100


def restart_until_it_ends(rig, **settings):
    """As a supervisor would. Returns the exit statuses."""
    statuses = []
    while 0 not in statuses:
        assert len(statuses) < 10, statuses
        statuses.append(rig.spawn(until="end", kafka_property=SHORT_SESSION, **settings).wait(90))
    return statuses


@pytest.mark.parametrize("guarantee", GUARANTEES)
def test_a_ticket_that_kills_the_process_is_found(brokers, make_rig, guarantee):
    rig, sound = make_rig(brokers, partitions=2), tickets(24)
    rig.send([*sound[:12], ticket("killer", "ABORT"), *sound[12:]])
    statuses = restart_until_it_ends(rig, guarantee=guarantee)
    assert set(statuses[:-1]) == {-signal.SIGABRT}
    rig.wait_out_transactions()
    (letter,) = rig.dead_letters()
    assert (letter["dlq.id"], letter["dlq.reason"]) == ("killer", "crashed_worker")
    assert len(rig.label_counts()) == 24
    assert (rig.commit_point(0).suspect, rig.commit_point(1).suspect) == (None, None)


def test_a_ticket_that_hangs_is_found(rig):
    rig.send([ticket("hangs", "HANG"), ticket("sound")])
    assert restart_until_it_ends(rig, inference_timeout_s=1, drain_timeout_s=8)[:-1] == [1] * 4
    assert [letter["dlq.id"] for letter in rig.dead_letters()] == ["hangs"]
    assert rig.label_counts() == {"sound": 1}
    assert rig.commit_point().restart_count == 0, (
        "tickets stop running singly at the partition's end"
    )


def test_skip_is_the_way_out(rig):
    rig.send([ticket(0), ticket("killer", "ABORT"), ticket(2)])
    assert rig.spawn(until="end", skip=f"{rig.topic}:0:1").wait(90) == 0
    (letter,) = rig.dead_letters()
    assert letter["dlq.reason"] == "skipped_by_operator"
    assert letter["value"].decode() == ticket("killer", "ABORT")[1]
    assert rig.label_counts() == {"0": 1, "2": 1}


def test_a_hung_batch_fails_healthz_and_ends_the_process(rig):
    port = free_port()
    process = rig.spawn(http_port=port, inference_timeout_s=3)
    wait_until(lambda: get(port, "/readyz")[0] == 200)
    assert get(port, "/healthz")[0] == 200
    rig.send([ticket("hangs", "HANG")])
    wait_until(lambda: get(port, "/healthz")[0] == 503)
    assert process.wait(60) == 1
    assert "--inference-timeout-s" in process.log()
    assert rig.lag() == 1
