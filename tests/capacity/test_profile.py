import dataclasses
import json

import pytest

from tests.support.fake_model import FakeModel
from tests.support.profiles import CPU, GPU, profile_of, saved
from worker.capacity import host
from worker.cli import main, sizing
from worker.config.load import load_settings
from worker.config.settings import BatchingSettings
from worker.errors import StopError, UsageError
from worker.runtime import profile as profiling
from worker.runtime.limits import Delivery, derive
from worker.runtime.profile import Costs, Point, fit_costs, load_profile

AT_LEAST_ONCE = Delivery(10)
QUICK = profiling.Effort(step=4, reach=2, passes=2, point_s=0, sample_s=0.01)
UNSET = BatchingSettings()


@pytest.mark.parametrize("costs", [CPU, GPU, Costs(1e-3, 2e-4, 5e-5, 1e-7, 0)])
def test_the_fit_predicts_a_mixed_batch_that_was_never_measured(costs):
    for lengths in ([3], [10, 200, 31], [100] * 50):
        fitted = profile_of(costs).costs.mixed_s(lengths, pads=False)
        assert fitted == pytest.approx(costs.mixed_s(lengths, pads=False), rel=0.01, abs=0.0015)


def test_noise_cannot_make_a_cost_negative():
    costs = fit_costs([Point(1, 16, 0.003), Point(2, 16, 0.002), Point(4, 16, 0.001)])
    assert min(vars(costs).values()) >= 0
    assert costs.uniform_s(4, 16) > 0


def test_the_knee_is_the_smallest_good_batch_not_the_largest():
    assert profile_of(GPU).knee == (128, 2048)
    assert profile_of(CPU).knee == (32, 512)


def test_the_wait_is_the_budget_less_two_batches_delivery_and_headroom():
    found = derive(profile_of(), 500, AT_LEAST_ONCE, UNSET)
    assert found.batch_p99_ms == pytest.approx(52.2)
    assert dataclasses.astuple(found.limits) == (32, 512, int(500 - 2 * 52.2 - 10 - 100), False)
    assert found.least_budget_ms <= 500


def test_exactly_once_takes_the_commit_interval_from_the_wait():
    settings = load_settings({"guarantee": "exactly-once", "commit_interval_ms": 150})
    assert derive(profile_of(), 500, Delivery.of(settings), UNSET).limits.max_wait_ms == 125


def test_a_tight_budget_shrinks_the_batch_but_not_below_the_longest_ticket():
    tight, hopeless = (derive(profile_of(), ms, AT_LEAST_ONCE, UNSET) for ms in (100, 20))
    assert (tight.limits.max_batch_tokens, tight.limits.max_wait_ms) == (256, 16)
    assert (hopeless.limits.max_batch_tokens, hopeless.limits.max_wait_ms) == (256, 0)
    assert hopeless.least_budget_ms == pytest.approx((2 * 26.6 + 10) / 0.8)


@pytest.mark.parametrize("name", ["max_batch_size", "max_batch_tokens", "max_wait_ms"])
def test_an_explicit_limit_wins(name):
    found = derive(profile_of(), 100, AT_LEAST_ONCE, BatchingSettings(**{name: 3000}))
    assert getattr(found.limits, name) == 3000


def test_a_profile_survives_its_file(tmp_path):
    profile = profile_of(variation=(0.9, 1.3), speed_alone=1.2)
    assert load_profile(saved(profile, tmp_path / "p.json")) == profile


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "newer release"),
        ({"format": "ticket-worker-trace"}, "not a profile"),
        ({"points": []}, "damaged"),
        ({"points": [{"size": 1, "length": 16, "seconds": 0}]}, "damaged"),
        ({"points": [{"size": "1", "length": 16, "seconds": 1}]}, r"Expected `int`.*size"),
        ({"subject": {}}, "missing required field `digest`"),
    ],
)
def test_a_wrong_profile_is_refused(tmp_path, change, words):
    path = tmp_path / "p.json"
    path.write_text(json.dumps(json.loads(profile_of().encode()) | change))
    with pytest.raises(UsageError, match=words):
        load_profile(str(path))


def measured(model):
    return profiling.measure_engine(model, profiling.subject_of(model, 2), ["a few words"], QUICK)


def test_every_stream_is_busy_while_batches_are_timed():
    model, running, most = FakeModel(concurrency=3, seconds_per_batch=0.005), [], []
    predict = model.predict

    def counting(batch):
        running.append(batch)
        predict(batch)
        most.append(len(running))
        running.pop()

    model.predict = counting
    assert min(point.seconds for point in measured(model).points) >= 0.005
    assert max(most) == 3


def test_measuring_stops_at_the_memory_ceiling():
    model = FakeModel()
    model.memory_tokens = 300
    assert max(point.size * point.length for point in measured(model).points) == 256


def test_a_broken_engine_is_named_without_its_words():
    model = FakeModel()
    model.broken = True
    with pytest.raises(StopError, match="being timed") as caught:
        measured(model)
    assert "private" not in str(caught.value)


def test_an_engine_that_batches_by_itself_gets_single_tickets_and_no_wait():
    limits = derive(measured(FakeModel(batches_itself=True)), 500, AT_LEAST_ONCE, UNSET).limits
    assert (limits.max_batch_size, limits.max_wait_ms) == (1, 0)


def test_tune_saves_a_profile_with_no_text(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sizing, "load_model", lambda _: FakeModel())
    monkeypatch.setattr(profiling, "FULL", QUICK)
    monkeypatch.setattr(host, "LONE_TICKETS_S", 0.3)
    sample, out = tmp_path / "sample.csv", tmp_path / "profile.json"
    sample.write_text("text\nmy confidential parcel\n")
    assert main(["tune", "--sample", str(sample), "--out", str(sample)]) == 2
    assert main(["tune", "--sample", str(sample), "--out", str(out), "--threads=2"]) == 0
    profile = load_profile(str(out))
    assert profile.host.read_cpu_s > 0
    assert f"Knee: {profile.knee.size} tickets" in capsys.readouterr().out
    assert profile.host.ticket_cpu_s > 0 < profile.host.token_wall_s
    assert "confidential" not in out.read_text()
