"""Whole systems: ticket-worker, Quix Streams and LitServe, saturated and under offered load."""

import argparse
import asyncio
import contextlib
import json
import time
from collections.abc import Sequence
from typing import Any

from benchmarks import live
from benchmarks.common import add_corpus_argument, describe_hardware, read_corpus, spread
from ops.broker.broker import free_port
from worker.engines.hardware import usable_cores
from worker.kafka.client.cluster import Cluster

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
_OURS = "ticket-worker"


class HttpRig:
    """A connection a ticket, so that no request waits for another's reply."""

    def __init__(self, stack: contextlib.ExitStack, model: str) -> None:
        self._port = free_port()
        server = live.Process("benchmarks.systems.lit_server", model, self._port, env=_ONE_THREAD)
        stack.enter_context(server).wait_until(self._answers, 0.5)

    def rate(self, texts: Sequence[str]) -> float:
        return len(texts) / max(self.latencies_s(texts, [0] * len(texts)))

    def latencies_s(self, texts: Sequence[str], arrivals_s: Sequence[float]) -> list[float]:
        async def offer() -> list[float]:
            now = time.monotonic()
            return await asyncio.gather(*map(self._post, texts, [now + s for s in arrivals_s]))

        return asyncio.run(offer())

    def _answers(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(self.rate(["Hello"]))
        return False

    async def _post(self, text: str, due_s: float) -> float:
        await asyncio.sleep(due_s - time.monotonic())
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        body = json.dumps({"text": text})
        head = "POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        writer.write(
            f"{head}Connection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        reply = await reader.read()
        writer.close()
        if b'"label"' not in reply:
            raise OSError(f"LitServe answered {reply[:200]!r}")
        return time.monotonic() - due_s


def quix_rig(stack: contextlib.ExitStack, brokers: str, model: str) -> live.Rig:
    kafka = live.create_topics(brokers, partitions=2 * usable_cores())
    arguments = model, brokers, kafka.input_topic[0], kafka.output_topic
    first, *others = (
        live.Process("benchmarks.systems.quix_app", *arguments, env=_ONE_THREAD)
        for _ in range(usable_cores())
    )
    rig, admin = live.Rig(stack, kafka, first), Cluster(kafka).admin
    for other in others:
        stack.enter_context(other)

    def all_have_partitions() -> bool:
        (asked,) = admin.describe_consumer_groups([kafka.input_topic[0]]).values()
        members = [] if asked.exception() else asked.result().members
        return sum(bool(m.assignment.topic_partitions) for m in members) == usable_cores()

    first.wait_until(all_have_partitions, 0.5)
    return rig


def compare(brokers: str, texts: list[str], args: argparse.Namespace) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        kafka = live.create_topics(brokers, partitions=2 * usable_cores())
        worker = live.WorkerProcess(kafka, *(["--model", args.model] * (args.model != "built-in")))
        rigs: dict[str, Any] = {_OURS: live.Rig(stack, kafka, worker)}
        rigs["Quix Streams"] = quix_rig(stack, brokers, args.model)
        rigs["LitServe"] = HttpRig(stack, args.model)
        rates = live.interleaved_rates(rigs, texts[: args.tickets], args.rounds)
        most = {name: spread(values)["median"] for name, values in rates.items()}
        best_peer = max(rate for name, rate in most.items() if name != _OURS)
        loads = []
        for per_second in (0.3 * best_peer, 0.8 * best_peer, 0.7 * most[_OURS]):
            arrivals_s = live.poisson_arrivals(per_second, args.seconds)
            offered = live.cycle(texts, len(arrivals_s))
            # Past its throughput a system's latency only says how long the run was.
            latency = {
                name: live.latencies_ms(rig.latencies_s(offered, arrivals_s))
                for name, rig in rigs.items()
                if per_second < most[name]
            }
            loads.append({"offered_per_s": per_second, **latency})
    return {
        "saturated_tickets_per_s": {name: spread(values) for name, values in rates.items()},
        "ours / best peer": most[_OURS] / best_peer,
        "latency": loads,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_corpus_argument(parser)
    parser.add_argument("--model", default="built-in")
    parser.add_argument("--tickets", type=int, default=600, help="in each saturated round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8, help="of each offered load")
    args = parser.parse_args()
    with live.broker() as brokers:
        results = compare(brokers, read_corpus(args.corpus), args)
    hardware = describe_hardware(["torch", "transformers", "litserve", "quixstreams"])
    live.show({"hardware": hardware, "model": args.model, **results})


if __name__ == "__main__":
    main()
