"""Time a model's engine with all of its streams busy, and the worker's own work around it."""

import contextlib
import dataclasses
import itertools
import logging
import platform
import random
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from worker.capacity.texts import sample_texts
from worker.config.settings import BatchingSettings, Settings
from worker.core.records import Classifier, Encoded, Predictions, Record
from worker.engines.hardware import usable_cores
from worker.errors import SlowDownError, StopError, describe_without_text
from worker.kafka.tools.publisher import Publisher
from worker.messages.labels import LabelWriter
from worker.metrics import Metrics
from worker.progress import advance
from worker.runtime.demo import embedded_worker
from worker.runtime.local import label_records
from worker.runtime.profile import Host, Point, Profile, Subject, length_class

_log = logging.getLogger("worker")
_SHORTEST = 16
_LARGEST_SIZE = 1024
_SLOWEST_BATCH_S = 1.0  # no budget is helped by knowing about slower ones
_VARIATION_SLICES = 100


@dataclass(frozen=True)
class Effort:
    step: int  # between one size or length and the next
    reach: int  # the largest batch, in multiples of the device's default token limit
    passes: int  # over the whole grid, so that a slow moment spoils no point
    point_s: float  # for each point in each pass
    sample_s: float


FULL = Effort(step=2, reach=4, passes=3, point_s=0.05, sample_s=10.0)
SHORT = Effort(step=4, reach=2, passes=3, point_s=0.005, sample_s=0.5)


def subject_of(model: Classifier, threads: int | None) -> Subject:
    identity, traits = model.identity, model.traits
    return Subject(
        identity.digest,
        identity.engine,
        traits.device.partition(":")[0],
        _hardware(traits.device),
        threads or usable_cores(),
        traits.concurrency,
        traits.pads,
        traits.batches_itself,
    )


def profile_for(
    model: Classifier, settings: Settings, saved: Profile | None, current: Profile | None
) -> Profile:
    """For a worker's governor. It takes a short profile if neither of these holds."""
    subject = subject_of(model, settings.model.threads)
    if known := next((p for p in (saved, current) if p and p.subject == subject), None):
        return known
    if saved:
        differs = {"differs_in": saved.subject.differences(subject)}
        _log.warning("--profile is for another model, engine or device", extra=differs)
    _log.info("Taking a short profile")
    sample = sample_texts(None, settings.messages, model.cleaning, limit=200)
    return measure_engine(model, subject, sample, SHORT)


def measure_engine(
    model: Classifier, subject: Subject, texts: Sequence[str], effort: Effort
) -> Profile:
    """`texts` matter, since an engine may take longer over a ticket that it finds hard."""
    try:
        with ThreadPoolExecutor(subject.concurrency, "profile") as pool:
            bench = _Bench(model, model.encode(texts), pool, subject.concurrency, effort)
            profile = Profile(
                model.identity.name, subject, bench.grid(), early_shares=bench.early_shares()
            )
            return bench.with_sample(profile)
    except StopError:
        raise
    except Exception as error:
        raise StopError(
            f"The engine failed while it was being timed ({describe_without_text(error)}). "
            "Check that `ticket-worker classify` works with these settings."
        ) from None


@dataclass
class _Bench:
    model: Classifier
    sample: list[Encoded]
    pool: ThreadPoolExecutor
    streams: int
    effort: Effort
    rng: random.Random = dataclasses.field(default_factory=lambda: random.Random(0))

    def grid(self) -> tuple[Point, ...]:
        times: dict[tuple[int, int], list[float]] = {}
        longest = self.model.max_tokens
        for length in [*self._steps(_SHORTEST, longest - 1), longest]:
            for size in self._sizes(length):
                try:
                    times[size, length] = self._uniform(size, length)
                except SlowDownError:
                    if not times:
                        raise
                    break
                if min(times[size, length]) > _SLOWEST_BATCH_S:
                    break
        for _ in range(self.effort.passes - 1):
            for shape, seconds in times.items():
                with contextlib.suppress(SlowDownError):
                    seconds += self._uniform(*shape)
        # The lower middle, since a shape's first run may pay for warming up.
        return tuple(Point(*shape, statistics.median_low(s)) for shape, s in times.items())

    def early_shares(self) -> tuple[float, ...]:
        if not self.model.has_first_stage:
            return ()
        classes = length_class(np.array([len(ticket.token_ids) for ticket in self.sample]))
        sizes = np.bincount(classes)
        early = np.bincount(classes[self.model.answer_early(self.sample)[0]], minlength=len(sizes))
        return tuple((early / sizes.clip(min=1)).round(4).tolist())

    def with_sample(self, profile: Profile) -> Profile:
        """Adds how real tickets vary around the formula, and what idle streams are worth."""
        batches = self._real_batches(profile)
        together, alone = [], []
        for turn in range(passes := self.effort.passes):
            part, duration_s = batches[turn::passes], self.effort.sample_s / passes
            together += self._against_formula(profile, part, self.streams, duration_s)
            if self.streams > 1:
                alone += self._against_formula(profile, part, 1, duration_s / 3)
        ratios, weights = np.array(together).T
        middles = (np.arange(_VARIATION_SLICES) + 0.5) / _VARIATION_SLICES
        variation = np.quantile(ratios, middles, weights=weights, method="inverted_cdf")
        speed = np.median(ratios) / np.median([ratio for ratio, _ in alone or together])
        return dataclasses.replace(
            profile,
            variation=tuple(float(f"{ratio:.4g}") for ratio in variation),
            speed_alone=round(float(np.clip(speed, 1, self.streams)), 3),
        )

    def _steps(self, first: int, most: int) -> list[int]:
        powers = (first * self.effort.step**n for n in itertools.count())
        return list(itertools.takewhile(lambda number: number <= most, powers))

    def _sizes(self, length: int) -> list[int]:
        traits = self.model.traits
        most = min(_LARGEST_SIZE, self.effort.reach * traits.max_batch_tokens // length)
        return self._steps(1, 1 if traits.batches_itself else max(1, most))

    def _uniform(self, size: int, length: int) -> list[float]:
        batches = [[self._of_length(length) for _ in range(size)] for _ in range(self.streams + 2)]
        return [seconds for _, seconds in self._time(batches, self.streams, self.effort.point_s)]

    def _of_length(self, length: int) -> Encoded:
        """One ticket's words, cut or repeated, between its first and last tokens."""
        ids = self.rng.choice(self.sample).token_ids
        body = itertools.islice(itertools.cycle(ids[1:-1] or ids), length - 2)
        return Encoded([ids[0], *body, ids[-1]], False)

    def _real_batches(self, profile: Profile) -> list[list[Encoded]]:
        """Full at the knee, and of similar lengths for an engine that pads."""
        tickets = self.rng.choices(self.sample, k=max(3000, 20 * profile.knee.size))
        if profile.subject.pads:
            tickets.sort(key=lambda ticket: len(ticket.token_ids))
        batches: list[list[Encoded]] = [[]]
        tokens = 0
        for ticket in tickets:
            tokens += len(ticket.token_ids)
            if batches[-1] and (
                len(batches[-1]) == profile.knee.size or tokens > profile.knee.tokens
            ):
                batches.append([])
                tokens = len(ticket.token_ids)
            batches[-1].append(ticket)
        self.rng.shuffle(batches)
        return batches

    def _against_formula(
        self, profile: Profile, batches: list[list[Encoded]], streams: int, duration_s: float
    ) -> list[tuple[float, float]]:
        """For each batch, its time over the formula's, and the formula's."""
        pairs = []
        for batch, seconds in self._time(batches, streams, duration_s):
            lengths = [len(ticket.token_ids) for ticket in batch]
            expected_s = profile.costs.mixed_s(lengths, profile.subject.pads)
            pairs.append((seconds / expected_s, expected_s))
        return pairs

    def _time(
        self, batches: list[list[Encoded]], streams: int, duration_s: float
    ) -> list[tuple[list[Encoded], float]]:
        start, turns = threading.Barrier(streams), itertools.count()

        def stream() -> list[tuple[list[Encoded], float]]:
            start.wait()
            timed: list[tuple[list[Encoded], float]] = []
            end_s = time.perf_counter() + duration_s
            while not timed or time.perf_counter() < end_s:
                batch = batches[next(turns) % len(batches)]
                started = time.perf_counter()
                self.model.predict(batch)
                timed.append((batch, time.perf_counter() - started))
            return timed

        running = [self.pool.submit(stream) for _ in range(streams)]
        wait(running)  # all must end before a failure lets the next shape begin
        advance()
        return [timed for future in running for timed in future.result()]


def _hardware(device: str) -> str:
    if device.startswith("cuda"):
        import torch

        return torch.cuda.get_device_name(device)
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


_TICKETS = 4096
_LARGE_BATCH = 128
_POLLING_S = 0.5
LONE_TICKETS_S = 4.0
_LOAD = 0.6  # of one stream
_LEAST_GAP_S = 0.02
_MAX_CHARACTERS = 10_000


def measure_host(model: Classifier, texts: Sequence[str]) -> Host:
    """CPU time is the whole process's, so nothing else may run in it meanwhile."""
    texts = list(itertools.islice(itertools.cycle(texts), _TICKETS))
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
    return Host(batch_s, ticket_s, cpu_s / tokens, wall_s / tokens, polling_cores)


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


def with_read_cost(profile: Profile, model: Classifier, texts: Sequence[str]) -> Profile:
    """Times the worker on tickets that come one by one.

    Each then has a fetch, a wake-up and a request of its own, and meets caches that the engine has
    just emptied. On a CPU that is several times what the host spends on a ticket of a backlog. It
    errs high, since the embedded broker's threads are counted too.
    """
    subject, host = profile.subject, profile.host
    if subject.device != "cpu" or subject.concurrency != subject.threads:
        return profile  # the engine has other cores, or threads that we cannot tell from the rest
    texts = [text[:_MAX_CHARACTERS] for text in texts[:200]]
    lengths = [len(ticket.token_ids) for ticket in model.encode(texts)]
    engine_s = sum(profile.costs.uniform_s(1, length) for length in lengths) / len(lengths)
    gap_s = max(_LEAST_GAP_S, engine_s / _LOAD)
    sent = list(itertools.islice(itertools.cycle(texts), max(1, round(LONE_TICKETS_S / gap_s))))
    explained_s: list[float] = []  # by the engine and the host's known costs

    def predict(batch: Sequence[Encoded]) -> Predictions:
        started_s = time.thread_time()
        predictions = model.predict(batch)
        engine_s = (time.thread_time() - started_s) * (1 + host.polling_cores)
        tickets_s = sum(host.ticket_cpu_s + len(t.token_ids) * host.token_cpu_s for t in batch)
        explained_s.append(engine_s + host.batch_cpu_s + tickets_s)
        return predictions

    cpu_s = _cpu_s_of_lone_tickets(_Altered(model, predict=predict), sent, gap_s) - sum(explained_s)
    read_cpu_s = min(0.1, max(0.0, cpu_s) / len(sent))
    return dataclasses.replace(profile, host=dataclasses.replace(host, read_cpu_s=read_cpu_s))


def _cpu_s_of_lone_tickets(model: Classifier, texts: Sequence[str], gap_s: float) -> float:
    """Of every thread but this one, which sends."""
    settings = Settings(batching=BatchingSettings(max_wait_ms=0))
    with contextlib.ExitStack() as stack:
        logging.disable(logging.INFO)
        stack.callback(logging.disable, logging.NOTSET)
        running = embedded_worker(settings, model, profile_for, round(1000 * gap_s))
        worker, check = stack.enter_context(running)
        publisher = Publisher(worker.settings.kafka, settings.messages)
        before_s = time.process_time() - time.thread_time()
        for record in _records(texts):
            publisher.publish(record)
            time.sleep(gap_s)
        publisher.flush()
        total = worker.metrics.total
        while total("labels_total") + total("dead_letters_total") < len(texts):
            check()
            time.sleep(gap_s)
        return time.process_time() - time.thread_time() - before_s
