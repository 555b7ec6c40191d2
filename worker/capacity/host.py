"""For `tune`: time the worker's own work around the engine."""

import dataclasses
import itertools
import time
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import orjson

from worker.config.settings import BatchingSettings, Settings
from worker.core.records import Classifier, Encoded, Predictions, Record
from worker.kafka.tools.publisher import Publisher
from worker.messages.labels import LabelWriter
from worker.metrics import Metrics
from worker.runtime.local import label_records
from worker.runtime.profile import Costs, Host, Profile
from worker.runtime.service import embedded_worker

_TICKETS = 4096
_LARGE_BATCH = 128
_POLLING_S = 0.5
LONE_TICKETS_S = 4.0
_LOAD = 0.6  # of one stream
_LEAST_GAP_S = 0.02
_MAX_CHARACTERS = 10_000


def with_host(profile: Profile, model: Classifier, sample: Sequence[str]) -> Profile:
    """CPU time is the whole process's, so nothing else may run in it meanwhile."""
    texts = list(itertools.islice(itertools.cycle(sample), _TICKETS))
    cpu_s, wall_s, tokens = time.process_time(), time.perf_counter(), 0
    for start in range(0, _TICKETS, 128):
        encoded = model.encode(texts[start : start + 128])
        model.answer_early(encoded)
        tokens += sum(len(ticket.token_ids) for ticket in encoded)
    cpu_s, wall_s = time.process_time() - cpu_s, time.perf_counter() - wall_s
    batched_s, singly_s = (_pipeline_cpu_s(model, texts, size) for size in (_LARGE_BATCH, 1))
    batch_s = max(0.0, singly_s - batched_s) / (1 - 1 / _LARGE_BATCH)
    polling_cores = min(0.5, _pipeline_cpu_s(model, texts[:1], 1, _POLLING_S) / _POLLING_S)
    ticket_s = max(0.0, singly_s - batch_s)
    host = Host(batch_s, ticket_s, cpu_s / tokens, wall_s / tokens, polling_cores)
    # Otherwise the engine has other cores, or threads that we cannot tell from the rest.
    if profile.subject.device == "cpu" and profile.subject.concurrency == profile.subject.threads:
        host = dataclasses.replace(host, read_cpu_s=_read_cpu_s(model, sample, profile.costs, host))
    return dataclasses.replace(profile, host=host)


class _Altered:
    """A model with some of its members replaced."""

    def __init__(self, model: Classifier, **members: object) -> None:
        vars(self).update(members, _model=model)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _pipeline_cpu_s(
    model: Classifier, texts: Sequence[str], batch_size: int, pause_s: float = 0
) -> float:
    """For each ticket. All get the tokens and the result of the first, which takes no CPU."""
    encoded = model.encode(texts[:1])
    predicted = model.predict(encoded)

    def predict(batch: Sequence[Encoded]) -> Predictions:
        if pause_s:
            time.sleep(pause_s)
        return predicted.take([0] * len(batch))

    streams = 1 if pause_s else model.traits.concurrency  # so that one batch fills the device
    free = _Altered(
        model,
        traits=dataclasses.replace(model.traits, batches_itself=False, concurrency=streams),
        has_first_stage=False,
        encode=lambda texts: encoded * len(texts),
        predict=predict,
    )
    settings = Settings(batching=BatchingSettings(batch_size, 1 << 20, 0))
    writer, metrics = LabelWriter(settings.messages), Metrics()
    records = list(_records(texts))
    started_s = time.process_time()
    for _ in label_records(records, settings, free, lambda jobs, _: writer.labels(jobs), metrics):
        pass
    return (time.process_time() - started_s) / len(texts)


def _records(texts: Sequence[str]) -> Iterator[Record]:
    for number, text in enumerate(texts):
        yield Record.numbered(number, orjson.dumps({"id": str(number), "text": text}), b"1")


def _read_cpu_s(model: Classifier, texts: Sequence[str], costs: Costs, host: Host) -> float:
    """Times the worker on tickets that come one by one.

    Each then has a fetch, a wake-up and a request of its own, and meets caches that the engine has
    just emptied. On a CPU that is several times what the host spends on a ticket of a backlog. It
    errs high, since the embedded broker's threads are counted too.
    """
    texts = [text[:_MAX_CHARACTERS] for text in texts[:200]]
    lengths = [len(ticket.token_ids) for ticket in model.encode(texts)]
    gap_s = max(_LEAST_GAP_S, fmean(costs.uniform_s(1, length) for length in lengths) / _LOAD)
    sent = list(itertools.islice(itertools.cycle(texts), max(1, round(LONE_TICKETS_S / gap_s))))
    explained_s: list[float] = []  # by the engine and the host's known costs

    def predict(batch: Sequence[Encoded]) -> Predictions:
        started_s = time.thread_time()
        predictions = model.predict(batch)
        engine_s = (time.thread_time() - started_s) * (1 + host.polling_cores)
        tickets_s = sum(host.ticket_cpu_s + len(t.token_ids) * host.token_cpu_s for t in batch)
        explained_s.append(engine_s + host.batch_cpu_s + tickets_s)
        return predictions

    settings = Settings(batching=BatchingSettings(max_wait_ms=0))
    metered = _Altered(model, predict=predict)
    with embedded_worker(settings, metered, round(1000 * gap_s)) as (worker, check_worker):
        publisher = Publisher(worker.settings.kafka, settings.messages)
        before_s = time.process_time() - time.thread_time()  # all threads but this, which sends
        for record in _records(sent):
            publisher.publish(record)
            time.sleep(gap_s)
        publisher.flush()
        while sum(map(worker.metrics.total, ("labels_total", "dead_letters_total"))) < len(sent):
            check_worker()
            time.sleep(gap_s)
        cpu_s = time.process_time() - time.thread_time() - before_s
    return min(0.1, max(0.0, cpu_s - sum(explained_s)) / len(sent))
