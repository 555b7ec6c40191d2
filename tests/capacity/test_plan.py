import json
import time
from dataclasses import replace
from types import SimpleNamespace

import lxml.html
import numpy as np
import pytest

from tests.support.fake_model import FakeModel
from tests.support.profiles import GPU, profile_of, saved
from tests.support.rig import ticket
from worker.capacity import planner
from worker.capacity.day import Day, Span, Trace, load_trace
from worker.capacity.planner import Offer, make_plan
from worker.cli import main, sizing
from worker.config.commands import PlanOptions
from worker.config.load import load_settings
from worker.errors import StopError, UsageError
from worker.runtime.profile import Host

CPU_OFFER = Offer("cpu.json", profile_of(), 0.1)
GPU_OFFER = Offer("gpu.json", profile_of(GPU, device="cuda", host=Host(token_wall_s=3e-6)), 1.0)


@pytest.fixture(autouse=True)
def small_and_fake(monkeypatch):
    monkeypatch.setattr(planner, "TRIAL_TICKETS", 800)
    monkeypatch.setattr(planner, "TICKETS_PER_PLACE", 10)
    monkeypatch.setattr(planner, "PEAK_TICKETS", 800)
    fake = FakeModel()
    model = SimpleNamespace(
        digest=fake.identity.digest, cleaning=fake.cleaning, text_fields=(), tokenizer=fake
    )
    monkeypatch.setattr(sizing, "open_model", lambda _: model)


def day_of(*per_s):
    """An hour at each rate. A CPU replica takes about 100 of these tickets a second."""
    return Day(0, np.repeat(np.array(per_s, float), 3600), np.array([90]))


def planned(day, offers=(CPU_OFFER,), budget_ms=300, processes=None, **given):
    given |= {"max_utilisation": 0.85, "replay_tickets": 5000}
    options = PlanOptions(file="", profile=(), price_per_hour=(), **given)
    stated = {"processes": processes} if processes else {}
    return make_plan(
        day, offers, options, load_settings({"latency_budget_ms": budget_ms, **stated})
    )


def replicas(option):
    return [hour.replicas for hour in option.hours]


def test_replicas_follow_the_load_and_pay_for_starting():
    plan = planned(day_of(0, 50, 500, 160), startup_s=360)
    assert replicas(plan.chosen) == [1, 1, 6, 2]
    assert plan.chosen.partitions == 6
    assert plan.chosen.cost == pytest.approx((10 + 5 * 0.1) * 0.1)
    assert plan.chosen.device_hours_at_peak == 24
    assert plan.chosen.p99_ms <= 300
    assert plan.lag_threshold == pytest.approx(0.4 * plan.chosen.capacity.safe_per_s, abs=1)
    unbatched = plan.baselines[0]
    assert unbatched.capacity.max_per_s == pytest.approx(100)
    assert plan.chosen.capacity.safe_per_s > unbatched.capacity.safe_per_s


def test_partitions_that_do_not_divide_cost_replicas():
    assert replicas(planned(day_of(330)).chosen) == [4]
    assert replicas(planned(day_of(330), partitions=5).chosen) == [5]
    with pytest.raises(StopError, match="--partitions"):
        planned(day_of(330), partitions=2)


def test_a_short_peak_that_the_partitions_cannot_take_is_told():
    day = day_of(50, 50, 50, 50)
    day.per_second[:60] = 150
    assert "needs 2 replicas" in dict(planned(day, partitions=1).notes())["too_few_partitions"]


def test_a_budget_under_one_ticket_s_time_is_refused():
    with pytest.raises(StopError, match=r"least at any load is 2\d ms"):
        planned(day_of(10), budget_ms=15)


def test_a_baseline_that_misses_the_budget_says_so():
    plan = planned(day_of(10), budget_ms=80)
    assert [option.meets_budget for option in plan.baselines] == [True, False]
    assert "fixed 16" in dict(plan.notes())["misses_budget"]


def test_a_light_load_is_cheaper_on_a_cpu_and_a_heavy_one_on_a_gpu():
    light, heavy = (planned(day_of(rate), [GPU_OFFER, CPU_OFFER]) for rate in (50, 2000))
    assert (light.chosen.offer, heavy.chosen.offer) == (CPU_OFFER, GPU_OFFER)
    assert "cpu_is_cheaper" in dict(light.notes())
    assert "cpu_is_cheaper" not in dict(heavy.notes())
    assert "3,704 tickets a second" in dict(heavy.notes())["tokenizer_is_the_limit"]


def test_a_gpu_gets_the_processes_that_feed_it_and_they_get_partitions():
    subject = replace(GPU_OFFER.profile.subject, threads=8)
    offer = GPU_OFFER._replace(profile=replace(GPU_OFFER.profile, subject=subject))
    one, fed = (planned(day_of(8000), [offer], processes=n).chosen for n in (1, 0))
    # The device takes 11,400 of these tickets a second, and a process feeds 3,700.
    assert (replicas(one), replicas(fed), fed.processes) == ([3], [1], 5)
    assert fed.partitions % 5 == 0
    assert fed.capacity.max_per_s == pytest.approx(11_400, rel=0.1)
    assert planned(day_of(800), [offer], partitions=3).chosen.processes == 3
    with pytest.raises(UsageError, match="--partitions"):
        planned(day_of(800), [offer], partitions=3, processes=4)


def test_too_many_replicas_for_batches_to_fill():
    assert "batches_do_not_fill" in dict(planned(day_of(20), min_replicas=6).notes())
    assert dict(planned(day_of(20)).notes()) == {}


def test_a_recorded_burst_needs_more_than_its_mean_rate():
    gaps_ms = np.array([0] * 200 + [50] * 1000)
    trace = Trace("0" * 12, 0, gaps_ms.tolist(), [90] * len(gaps_ms))
    plan = planned(trace.day(scale=1))
    assert plan.chosen.peak_replicas >= 5
    assert plan.chosen.partitions >= plan.chosen.peak_replicas


@pytest.mark.parametrize("scale", [0.5, 1, 3.5])
def test_a_trace_scales(scale):
    day = Trace("", 0, [10] * 5000, list(range(1, 5001))).day(scale)
    times_s, tokens = day.draw(Span(0, 60), 1, np.random.default_rng(0))
    assert len(tokens) == pytest.approx(5000 * scale, rel=0.04)
    assert (np.diff(times_s) >= 0).all()


@pytest.fixture
def command(tmp_path):
    (tmp_path / "counts.csv").write_text("minute,count\n09:00,600\n09:01,1200\n")
    (tmp_path / "sample.jsonl").write_text(json.dumps({"text": "word " * 90}))
    profile = saved(profile_of(), tmp_path / "<b>cpu.json")
    files = [str(tmp_path / "counts.csv"), "--sample", str(tmp_path / "sample.jsonl")]
    return ["plan", *files, "--profile", profile, "--price-per-hour", "0.9"]


def test_plan_writes_json_a_config_for_run_and_a_page(command, tmp_path, capsys):
    config, page = tmp_path / "plan.toml", tmp_path / "plan.html"
    outputs = ["--out", str(config), "--page", str(page), "--json", "--cleaning-rules", "email-1"]
    outputs += ["--processes", "2"]
    assert main([*command, "--latency-budget-ms", "300", "--scale", "2", *outputs]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["version"], result["tickets"], result["mean_tokens"]) == (1, 3600, 90)
    assert result["plan"]["cost_per_1000"] == pytest.approx(0.9 / 30 / 3.6)
    assert [hour["start"] for hour in result["plan"]["hours"]] == ["09:00"]
    written = load_settings({}, config_path=str(config))
    assert written.model.expect_digest == profile_of().subject.digest
    assert written.model.cleaning_rules == "email-1"
    assert written.run.processes == result["plan"]["processes"] == 2
    batching = written.batching
    assert result["plan"]["settings"].items() <= vars(batching).items()
    assert batching.latency_budget_ms == 300
    tree = lxml.html.fromstring(page.read_bytes())
    assert len(tree.xpath("//figure/svg")) == 4
    assert not tree.xpath("//b | //script | //*[@src]")
    assert "<b>cpu.json" in tree.text_content()


def test_the_summary_compares_with_the_usual_guesses(command, capsys):
    assert main([*command, "--latency-budget-ms", "300"]) == 0
    summary = capsys.readouterr().out
    assert all(words in summary for words in ("0.0167", "no batching", "fixed 16, 100 ms"))


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ([], "--latency-budget-ms"),
        (["--latency-budget-ms", "300", "--price-per-hour", "1"], "for each --profile"),
        (["--latency-budget-ms", "300", "--page", "no/such/page.html"], "folder that exists"),
        (["--latency-budget-ms", "300", "--scale", "1e-9"], "no tickets"),
    ],
)
def test_a_wrong_call_is_refused(command, capsys, extra, words):
    assert main([*command, *extra]) == 2
    assert words in capsys.readouterr().err


def test_another_models_profile_is_refused(command, tmp_path, capsys):
    profile = tmp_path / "<b>cpu.json"
    profile.write_text(profile.read_text().replace('"digest": "', '"digest": "other-'))
    assert main([*command, "--latency-budget-ms", "300", "--out", str(tmp_path / "p.toml")]) == 2
    assert "another model (other-" in capsys.readouterr().err
    assert not (tmp_path / "p.toml").exists()


def test_edited_settings_are_replaced_only_when_asked(command, tmp_path):
    (config := tmp_path / "plan.toml").write_text("# mine")
    command += ["--latency-budget-ms", "300", "--out", str(config)]
    assert (main(command), config.read_text()) == (2, "# mine")
    assert main([*command, "--overwrite"]) == 0
    assert "latency" in config.read_text()


def test_a_damaged_trace_is_refused(tmp_path):
    (path := tmp_path / "t.json").write_bytes(Trace("", 0, [0, -5], [1, 1]).encode())
    with pytest.raises(UsageError, match=r"damaged.*>= 0.*gaps_ms"):
        load_trace(str(path))


def test_record_keeps_times_and_lengths_and_leaves_the_group_alone(
    make_rig, brokers, tmp_path, capsys
):
    rig, out = make_rig(brokers, partitions=3), tmp_path / "trace.json"
    start_ms = int(time.time() - 3600) * 1000
    sent = [(2500, "secret " * 7), (0, "secret"), (40, "secret words"), (9000, "too late")]
    records = [
        {"key": f"key{ms}", "value": ticket(f"key{ms}", text)[1], "timestamp": start_ms + ms}
        for ms, text in sent
    ]
    rig.send([*records, {"value": "{", "timestamp": start_ms}])
    place = ["--brokers", brokers, "--input-topic", rig.topic, "--group", rig.kafka.group]
    assert main(["record", *place, "--until", str(start_ms + 9000), "--out", str(out)]) == 0
    assert "1 invalid_json" in capsys.readouterr().out
    trace = load_trace(str(out))
    assert trace.start_ms == start_ms
    assert (trace.gaps_ms, trace.tokens) == ([0, 40, 2460], [1, 2, 7])
    assert "secret" not in out.read_text()
    assert "key" not in out.read_text()
    assert rig.lag() == 5
    profile = ["--profile", saved(profile_of(), tmp_path / "p.json"), "--price-per-hour", "1"]
    assert main(["plan", str(out), *profile, "--latency-budget-ms", "300"]) == 0
    assert main(["record", *place, "--start-from", "1m", "--out", str(out)]) == 1
