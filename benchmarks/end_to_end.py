"""The whole worker on a real broker: its speed, latency and memory, and the cascade's gain."""

import argparse
import contextlib
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any

from benchmarks import live
from benchmarks.backlog import QuietRig, rates_and_costs
from benchmarks.common import add_corpus_argument, describe_hardware, read_corpus, spread
from benchmarks.host import NULL_ENGINE
from worker.config.settings import ModelSettings
from worker.engines.load import load_classifier
from worker.engines.protocol import run_all

_LONE_TICKETS, _LONE_GAP_S = 40, 0.25
_LOAD, _LOAD_S = 0.5, 8


class EngineAlone:
    """Tokenizing and the engine on length-sorted batches, with no Kafka."""

    def __init__(self, model: str | None) -> None:
        self.classifier = load_classifier(ModelSettings(model=model))

    def rate(self, texts: Sequence[str]) -> float:
        started = time.perf_counter()
        run_all(self.classifier.engine, [t.token_ids for t in self.classifier.encode(texts)])
        return len(texts) / (time.perf_counter() - started)


def lone_ticket(rig: live.Rig, engine: EngineAlone, texts: Sequence[str]) -> dict[str, float]:
    """What is left of each latency after the wait and the same ticket's time in the engine."""
    texts, rng = texts[:_LONE_TICKETS], random.Random(0)
    # Uneven, so that arrivals do not keep step with the worker's own timers.
    arrivals_s = [(n + 1 + rng.random() / 3) * _LONE_GAP_S for n in range(len(texts))]
    latencies_s = rig.latencies_s(texts, arrivals_s)
    inference_s = [1 / engine.rate([text]) for text in texts]
    wait_s = rig.process.metric("max_wait_seconds")
    rest_s = [total - own - wait_s for total, own in zip(latencies_s, inference_s, strict=True)]
    return {
        "median_ms": 1000 * statistics.median(latencies_s),
        "max_wait_ms": 1000 * wait_s,
        "median_inference_ms": 1000 * statistics.median(inference_s),
        "median_rest_ms": 1000 * statistics.median(rest_s),
    }


def speed(brokers: str, texts: Sequence[str], model: str | None, rounds: int) -> dict[str, Any]:
    flags = ("--model", model) if model else ()
    with contextlib.ExitStack() as stack:
        rigs = {}
        for guarantee in ("at-least-once", "exactly-once"):
            kafka = live.create_topics(brokers)
            process = live.WorkerProcess(kafka, *flags, "--guarantee", guarantee)
            rigs[guarantee] = QuietRig(stack, kafka, process)
        engine = EngineAlone(model)
        rates = live.interleaved_rates({"engine alone": engine, **rigs}, texts, rounds)
        arrivals_s = live.poisson_arrivals(_LOAD * min(rates["at-least-once"]), _LOAD_S)
        offered = live.cycle(texts, len(arrivals_s))
        worker = rigs["at-least-once"].process
        return {
            "engine": engine.classifier.identity.engine,
            "tickets_per_s": {name: spread(values) for name, values in rates.items()},
            "worker / engine alone": live.ratio(rates["at-least-once"], rates["engine alone"]),
            "exactly-once / at-least-once": live.ratio(
                rates["exactly-once"], rates["at-least-once"]
            ),
            "processed / useful tokens": worker.metric("processed_tokens_total")
            / worker.metric("useful_tokens_total"),
            "read_committed_latency_at_half_load": {
                name: live.latencies_ms(rig.latencies_s(offered, arrivals_s))
                for name, rig in rigs.items()
            },
            "lone_ticket": lone_ticket(rigs["at-least-once"], engine, texts),
        }


def cascade(brokers: str, texts: Sequence[str], model: str, rounds: int) -> dict[str, Any]:
    """One trained model, with its first stage and with --no-cascade."""
    with contextlib.ExitStack() as stack:
        rigs = {}
        for flag in ("--cascade", "--no-cascade"):
            kafka = live.create_topics(brokers)
            rigs[flag] = QuietRig(stack, kafka, live.WorkerProcess(kafka, "--model", model, flag))
        found = rates_and_costs(rigs, live.interleaved_rates(rigs, texts, rounds))
        cpu_us, metric = found["cpu_us_per_ticket"], rigs["--cascade"].process.metric
        return found | {
            "gain_per_cpu_second": cpu_us["--no-cascade"] / cpu_us["--cascade"],
            "answered_early": metric("early_answers_total") / metric("labels_total"),
            "sample": {o: metric("early_samples_total", outcome=o) for o in ("agreed", "differed")},
        }


def memory(
    brokers: str, texts: Sequence[str], flags: Sequence[str], count: int
) -> dict[str, float]:
    """The whole backlog is in the topic before the worker starts."""
    kafka = live.create_topics(brokers)
    live.Sender(brokers, kafka.input_topic[0]).send(live.cycle(texts, count))
    started = time.monotonic()
    with live.WorkerProcess(kafka, *flags) as worker:
        worker.wait_ready()
        results = {"ready_s": time.monotonic() - started}
        for done in (count // 10, count):
            worker.wait_until(lambda done=done: worker.metric("labels_total") >= done, 0.5, count)
            results[f"mib_after_{done}"] = worker.metric("process_resident_memory_bytes") / 2**20
    return results | {"ratio": results[f"mib_after_{count}"] / results[f"mib_after_{count // 10}"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "cascade", "memory"])
    add_corpus_argument(parser)
    parser.add_argument("--model", help="default: the built-in model")
    parser.add_argument("--tickets", type=int, help="default: 1,500 a round; 30,000 for memory")
    parser.add_argument("--null", action="store_true", help="memory: an engine that does nothing")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    texts = read_corpus(args.corpus)
    with live.broker() as brokers:
        if args.what != "memory":
            texts = live.cycle(texts, args.tickets or 1500)
            measure = speed if args.what == "speed" else cascade
            results = measure(brokers, texts, args.model or "builtin", args.rounds)
        else:
            flags = [*(["--model", args.model] if args.model else []), *NULL_ENGINE * args.null]
            results = memory(brokers, texts, flags, args.tickets or 30_000)
    live.show({"hardware": describe_hardware(), "model": args.model or "built-in", **results})


if __name__ == "__main__":
    main()
