import numpy as np
import pytest

from tests.support.profiles import GPU, profile_of
from worker.capacity.day import Arrivals
from worker.capacity.simulate import simulate
from worker.core.scheduler import Limits
from worker.runtime.limits import Delivery
from worker.runtime.profile import Host

INSTANT = Delivery(0)


def run(times_s, tokens=90, size=1, wait_ms=0, profile=None, delivery=INSTANT):
    """A ticket of 90 tokens takes 10 ms alone."""
    times_s, profile = np.array(times_s, float), profile or profile_of()
    arrivals = Arrivals(times_s, np.resize(tokens, len(times_s)))
    limits = Limits(size, 10_000, wait_ms, profile.subject.pads)
    return simulate(profile, limits, delivery, arrivals)


def assert_ms(outcome, expected):
    assert (1000 * outcome.latencies_s).tolist() == pytest.approx(expected, abs=0.01)


def test_the_mean_wait_is_what_queueing_theory_gives():
    """Pollaczek and Khinchine: with a fixed service time s, load / (2 (1 - load)) times s."""
    times_s = np.random.default_rng(0).exponential(0.01 / 0.6, 30_000).cumsum()
    outcome = run(times_s)
    assert outcome.latencies_s.min() == pytest.approx(0.01)
    assert outcome.latencies_s.mean() - 0.01 == pytest.approx(0.0075, rel=0.06)


def test_a_batch_closes_by_size_or_by_age():
    assert_ms(run([0, 0.02, 1], size=2, wait_ms=100), [39, 19, 110])


def test_a_batch_slows_while_another_stream_is_busy():
    assert_ms(run([0, 0.0025], profile=profile_of(concurrency=2, speed_alone=2)), [7.5, 7.5])


def test_padding_is_paid_for():
    assert_ms(run([0, 0], [65, 128], 2, 1, profile_of(pads=True)), [26.6, 26.6])


def test_exactly_once_holds_a_label_until_the_next_commit():
    assert_ms(run([0.03, 0.095], delivery=Delivery(20, transaction_ms=100)), [90, 125])


def test_the_tokenizer_takes_a_cpu_s_cores_and_caps_a_gpu():
    host = Host(token_cpu_s=1e-5, token_wall_s=1e-5, polling_cores=0.05)
    on_cpu = run([0] * 2000, profile=profile_of(host=host))
    on_gpu = run([0] * 2000, size=64, profile=profile_of(GPU, device="cuda", host=host))
    assert on_cpu.tickets_per_s == pytest.approx(0.95 / 0.0109, rel=0.01)
    assert on_gpu.tickets_per_s == pytest.approx(1 / 0.0009, rel=0.01)


def test_tickets_that_come_together_share_the_cost_of_a_read():
    profile = profile_of(host=Host(read_cpu_s=0.002))
    assert_ms(run([0, 1, 2], profile=profile), [12, 12, 12])
    assert_ms(run([0, 0, 0], profile=profile), [12, 22, 32])
