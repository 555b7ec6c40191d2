import logging
from types import SimpleNamespace

import pytest

from tests.support.fake_model import FakeModel
from tests.support.profiles import CPU, profile_of, saved
from tests.support.rig import tickets, wait_until
from worker.config.load import load_settings
from worker.core.scheduler import MicroBatch
from worker.errors import UsageError
from worker.metrics import Metrics
from worker.runtime import profile as profiling
from worker.runtime.limits import Governor


@pytest.fixture(autouse=True)
def quick_and_logged(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "worker")
    monkeypatch.setattr(profiling, "SHORT", profiling.Effort(4, 1, 1, 0, 0.01))


def profile_for(model):
    return profile_of(subject=profiling.subject_of(model, None))


def governing(model, saved, metrics=None, **given):
    settings = load_settings(given)
    profile = profiling.profile_for(model, settings, saved, None)
    return Governor(model, profile, settings, metrics or Metrics())


def run_batches(governor, model, slowdown):
    batch = MicroBatch([SimpleNamespace(lengths=[64], model=model)] * 4, "default", "64", "size")
    for _ in range(500):
        governor.ran(batch, slowdown * CPU.uniform_s(4, 64), running=2)


def test_with_no_budget_and_no_profile_nothing_is_measured():
    model = FakeModel()
    assert governing(model, None).limits.max_batch_size == 16
    assert not model.batch_sizes


def test_a_profile_alone_gives_its_knee():
    model = FakeModel()
    limits = governing(model, profile_for(model), max_batch_size=7).limits
    assert (limits.max_batch_size, limits.max_batch_tokens, limits.max_wait_ms) == (7, 512, 2)
    assert not model.batch_sizes


def test_a_profile_of_another_model_is_replaced_by_a_short_one(caplog):
    model = FakeModel("1" * 12)
    governing(model, profile_for(FakeModel()), latency_budget_ms=500)
    assert model.batch_sizes
    assert caplog.records[0].differs_in == ["digest"]


def test_limits_follow_drift_there_and_back(caplog):
    model = FakeModel()
    governor = governing(model, profile_for(model), latency_budget_ms=500)
    waits = []
    for turn, slowdown in enumerate([1.05, 2, 20, 1]):
        run_batches(governor, model, slowdown)
        waits.append(governor.review(10 * turn).max_wait_ms)
    assert waits == [285, 181, 0, 285]
    [warning] = [record for record in caplog.records if "cannot be met" in record.message]
    assert warning.least_budget_ms == pytest.approx((2 * 20 * 26.6 + 10) / 0.8, abs=1)


@pytest.mark.parametrize(("late", "warnings"), [(5, 0), (50, 1)])
def test_late_labels_are_told(caplog, late, warnings):
    model, metrics = FakeModel(), Metrics()
    governor = governing(model, profile_for(model), metrics, latency_budget_ms=500)
    for now in (0, 10):
        metrics.labels.labels("billing").inc(1000)
        metrics.budget_missed.labels("default", "16").inc(late)
        governor.review(now)
    assert caplog.text.count("labels are late") == warnings


def test_a_worker_derives_its_limits_and_again_for_a_new_model(rig, tmp_path, caplog):
    first, second = FakeModel(), FakeModel("1" * 12)
    models, path = iter([first, second]), saved(profile_for(first), tmp_path / "p.json")
    running = rig.start(load=lambda _: next(models), profile=path, latency_budget_ms=500)
    running.wait_for("max_wait_seconds", 0.285)
    assert running.total("max_batch_size") == 32
    assert not first.batch_sizes
    running.worker.reload()
    running.wait_for("model_reloads_total", outcome="ok")
    assert second.batch_sizes
    wait_until(lambda: caplog.text.count("Derived limits") >= 2)
    rig.send(records := tickets(50))
    running.wait_for("labels_total", 50)
    running.stop()
    rig.assert_labelled_once(records)


def test_a_missing_profile_stops_the_worker_before_the_model_loads(rig):
    error = rig.start(load=lambda _: pytest.fail("loaded"), profile="nowhere.json").ended()
    assert isinstance(error, UsageError)
    assert "nowhere.json" in str(error)
