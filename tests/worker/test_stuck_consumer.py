"""A consumer that lost its session in silence, as one did in a long chaos run."""

import pytest
from confluent_kafka import Consumer

from tests.support.rig import GUARANTEES, tickets, wait_until


@pytest.mark.parametrize("guarantee", GUARANTEES)
def test_a_consumer_that_does_not_rejoin_is_replaced(rig, monkeypatch, guarantee):
    made = []

    class Sticking(Consumer):
        stuck = False

        def subscribe(self, *args, **kwargs):
            made.append(self)
            super().subscribe(*args, **kwargs)

        def memberid(self):
            return "" if self.stuck else super().memberid()

        def poll(self, timeout):
            return None if self.stuck else super().poll(timeout)

        def consume(self, *args):
            return [] if self.stuck else super().consume(*args)

    monkeypatch.setattr("worker.kafka.consume.source.Consumer", Sticking)
    monkeypatch.setattr("worker.kafka.consume.source._CHECKS_AS_NON_MEMBER", 2)
    rig.send(tickets(20))
    worker = rig.start(guarantee=guarantee)
    wait_until(lambda: rig.lag() == 0)
    made[0].stuck = True
    rig.send(tickets(20, start=20))
    worker.wait_for("labels_total", 40)
    worker.stop()
    assert (len(made), worker.total("rebalances_total", kind="lost")) == (2, 1)
    rig.assert_labelled_once(tickets(40))
