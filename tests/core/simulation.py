"""A seeded world around the real scheduler, ledgers and commit logic.

Every step takes one enabled action at random, so any stage can be arbitrarily late.
"""

import random
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

from worker.config.settings import KafkaSettings, MessageSettings
from worker.core.coordinator import Coordinator, runs_alone
from worker.core.ledger import Acknowledgements, CommitPoint, Ledger, PartitionLedgers
from worker.core.records import (
    DecodedChunk,
    Encoded,
    ModelIdentity,
    Predictions,
    Prepared,
    Record,
    Records,
    Rejection,
    Ticket,
    Tombstone,
    one_by_one,
)
from worker.core.scheduler import Lane, Limits, Scheduler
from worker.messages.labels import Review
from worker.messages.routing import Routes

TOPIC = "tickets"
LANES = (Lane("vip", match=("plan", "vip"), max_wait_ms=0), Lane("default", share=0.2))
KINDS = ["sound"] * 40 + ["malformed", "tombstone", "raises"] * 2
RIGHT_OUTCOME = {"malformed": "invalid_json", "raises": "inference_failed"}
RIGHT_OUTCOME |= {"kills": "crashed_worker", "tombstone": "tombstone"}
RESULTS, REVIEW, ROUTED = "results", "review", ("queue0", "queue1")
DOUBTS = Review(MessageSettings(min_confidence=0.9))
MAX_STEPS = 60_000
MAX_PARTITIONS = 4
GENTLE_FAULTS = ["revoke"] * 4 + ["leader", "idle", "partition"]
HARSH_FAULTS = [*GENTLE_FAULTS, "crash", "lose", "crash", "lose", "coordinator"]


def places_of(jobs):
    return [(job.ledger.partition, offset) for job in jobs for offset in job.offsets]


def label_of(place):
    return f"label of {place}"


def is_early(record):
    """Also one that the encoder would fail on, or die of."""
    return record.is_easy and record.kind not in ("malformed", "tombstone")


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.exactly_once = seed % 2 == 1
        self.gentle = seed % 6 < 2  # rebalances and engine faults, but no crash and no loss
        self.now = self.leaderless_until = 0.0
        self.seen = Counter()
        self.records = {}  # (partition, offset): what it is
        self.routed = (*ROUTED, REVIEW) if seed % 5 < 2 else ()
        self.easy_share = 0.6 if seed % 7 < 3 else 0  # that the first stage answers
        self.logs = [self._make_log(partition) for partition in range(rng.randint(1, 3))]
        if not self.gentle and rng.random() < 0.3:
            rng.choice(list(self.records.values())).kind = "kills"
        self.commits = {}  # partition: (offset, metadata)
        self.output = defaultdict(list)  # topic: [(partition, offset)]
        self.written = Counter()  # (topic, (partition, offset))
        self.blamed = set()  # a dead letter has no copy, and none is due if it is committed
        self.routes = self._make_routes()
        self.struck = Counter()  # kills from outside while a record was the named suspect
        self.owner = dict.fromkeys(range(len(self.logs)))
        self.workers = [SimulatedWorker(self) for _ in range(rng.randint(1, 3))]

    def _make_log(self, partition):
        offsets, offset = [], 0
        for _ in range(self.rng.randint(5, 30)):
            offset += self.rng.choices([0, 3, 9000, 40_000], [40, 6, 1, 1])[0]
            self.records[partition, offset] = SimpleNamespace(
                kind=self.rng.choice(KINDS),
                id=f"{partition}-{self.rng.randint(0, 9)}",
                tokens=self.rng.choice([3, 12, 30, 100, 512]),
                lane=self.rng.choice(["vip", "default", "default"]),
                route=self.rng.choice([*ROUTED, None]),
                is_easy=self.rng.random() < self.easy_share,
                is_doubtful=self.rng.random() < 0.2,
            )
            offsets.append(offset)
            offset += 1
        return SimpleNamespace(offsets=offsets, end=offset + self.rng.choice([0, 1]))

    def _make_routes(self):
        """Each record has a label of its own, and so a route of its own."""
        if not self.routed:
            return Routes(KafkaSettings())
        routes = [(label_of(at), one.route) for at, one in self.records.items() if one.route]
        kafka = KafkaSettings(
            route=(*routes, *zip(ROUTED, ROUTED, strict=True)), review_topic=REVIEW
        )
        return Routes(kafka)

    def due_topics(self, place):
        record = self.records[place]
        if record.kind == "tombstone":
            return [RESULTS, *self.routed]
        topic = REVIEW if record.is_doubtful else record.route
        is_labelled = record.kind == "sound" or is_early(record)
        return [RESULTS, topic] if is_labelled and topic in self.routed else [RESULTS]

    def outputs_of(self, jobs):
        """(job, topic, the records of it that go there), in the order of producing."""
        copies = [
            (job, topic, job.take(places))
            for job in (jobs if self.routed else ())
            for topic, places in self.routes.of(
                job, () if job.unlabelled else DOUBTS.of(job)
            ).items()
        ]
        return [(job, RESULTS, job) for job in jobs] + copies

    def run(self):
        faulty_steps = self.rng.randint(100, 700)
        for step in range(MAX_STEPS):
            self.now += 0.001
            self.faulty = step < faulty_steps
            if self.faulty and self.rng.random() < 0.02:
                self._fault()
            self._assign()
            self.rng.choice(self.workers).step()
            if not self.faulty and self._caught_up():
                self._check_order()
                return self.seen
        raise AssertionError("no progress after the faults stopped")

    def _caught_up(self):
        return all(self.commits.get(n, (-1,))[0] == log.end for n, log in enumerate(self.logs))

    def _assign(self):
        for partition, owner in self.owner.items():
            worker = self.rng.choice(self.workers) if owner is None else None
            # A client reports a loss before it takes partitions again.
            if worker and not worker.dropped and not worker.leaving:
                self.owner[partition] = worker
                worker.assign(partition)

    def _fault(self):
        worker = self.rng.choice(self.workers)
        fault = self.rng.choice(GENTLE_FAULTS if self.gentle else HARSH_FAULTS)
        self.seen[fault] += 1
        if fault == "revoke":
            worker.begin_revoke()
        elif fault == "leader":  # nothing is written or acknowledged until another is elected
            self.leaderless_until = self.now + self.rng.uniform(0.02, 0.2)
        elif fault == "idle":  # for so long that the broker forgets the transactional ID
            self.now += 3600
            worker.forgotten = self.exactly_once
        elif fault == "partition":
            self._add_partition()
        elif fault == "coordinator":
            worker.misses_an_answer = True
        else:
            self._drop(worker, fault)

    def _add_partition(self):
        if len(self.logs) < MAX_PARTITIONS:
            self.owner[len(self.logs)] = None
            self.logs.append(self._make_log(len(self.logs)))
            self.routes = self._make_routes()

    def strike(self, worker):
        for partition in self._owned_by(worker):
            if suspect := self.commit_point(partition).suspect:
                self.struck[partition, suspect.offset] += 1

    def _drop(self, worker, fault):
        self.strike(worker)
        if fault == "crash":
            self.crash(worker)
        else:
            self._disown(worker)
            worker.dropped = True

    def _owned_by(self, worker):
        return [partition for partition, owner in self.owner.items() if owner is worker]

    def _disown(self, worker):
        worker.generation += 1
        self.owner |= dict.fromkeys(self._owned_by(worker))

    def crash(self, worker):
        self._disown(worker)
        self.workers[self.workers.index(worker)] = SimulatedWorker(self)

    def commit_point(self, partition):
        return CommitPoint.from_commit(*self.commits.get(partition, (0, None)))

    def write(self, topic, job):
        for single in one_by_one([job]):
            self._write_record(topic, single)

    def _write_record(self, topic, job):
        (place,) = places_of([job])
        assert topic in self.due_topics(place), f"misrouted: {place} went to {topic}"
        if isinstance(job.unlabelled, Rejection):
            outcome = job.unlabelled.reason
        else:
            outcome = "tombstone" if job.unlabelled else job.predictions.names[0][0]
        excused = outcome == "crashed_worker" and self.struck[place] >= 2
        right = RIGHT_OUTCOME.get(self.records[place].kind, label_of(place))
        if is_early(self.records[place]):
            right, self.seen["early"] = label_of(place), self.seen["early"] + 1
        assert outcome == right or excused, f"independent: {place} got {outcome}"
        self.seen[outcome.partition(" ")[0] if topic == RESULTS else topic] += 1
        self.written[topic, place] += 1
        if self.exactly_once or self.gentle:
            assert self.written[topic, place] == 1, f"repeated: {place} in {topic}"
        if isinstance(job.unlabelled, Rejection):
            self.blamed.add(place)
        else:
            self.output[topic].append(place)

    def _is_accounted_for(self, place):
        due = [RESULTS] if place in self.blamed else self.due_topics(place)
        return all(self.written[topic, place] for topic in due)

    def store(self, partition, commit_point):
        metadata = commit_point.metadata()
        assert len(metadata) <= 4095, "bounded: metadata"
        self.commits[partition] = commit_point.offset, metadata
        stored = self.commit_point(partition)
        self.seen["out of order"] += bool(stored.done)
        to_be_redone = set()  # IDs
        for offset in self.logs[partition].offsets:
            record = self.records[partition, offset]
            if offset < stored.offset or offset in stored.done:
                place = partition, offset
                assert self._is_accounted_for(place), f"accounted for: {place}"
                stale = record.kind != "malformed" and record.id in to_be_redone
                assert not stale, f"order: an older result would end up last: {partition}:{offset}"
            elif record.kind != "malformed":
                to_be_redone.add(record.id)

    def _check_order(self):
        for topic, places in self.output.items():
            newest = {}
            for place in dict.fromkeys(places):  # a repeat may come late, a first may not
                ticket_id = self.records[place].id
                if self.exactly_once or self.gentle:
                    assert newest.get(ticket_id, place) <= place, f"order: {place} in {topic}"
                newest[ticket_id] = place
        assert all(map(self._is_accounted_for, self.records))


class SimulatedWorker:
    def __init__(self, world):
        self.world, self.rng = world, (rng := world.rng)
        self.model = self._new_model()
        self.partitions = PartitionLedgers(rng.choice([2, 8, 32]), 2, len(world.routed))
        self.limits = Limits(rng.choice([1, 4, 16]), 600, rng.choice([0, 20]), rng.random() < 0.5)
        scheduler = Scheduler(self.limits, LANES)
        self.coordinator = Coordinator(self.partitions, scheduler, self.model, samples=True)
        self.preparing = deque()
        self.running = []
        self.waiting = deque()  # for room in the producer
        self.producing = deque()  # handed to the producer
        self.acknowledging = []  # written, and the worker does not know yet
        self.acknowledgements = Acknowledgements()
        self.commit = None
        self.leaving = []
        self.dropped = False  # by the group, and it does not know yet
        self.generation = 0
        self.forgotten = False  # its next transaction is refused, and its producer replaced
        self.misses_an_answer = False  # to its next commit, which may have landed
        self.actions = [self.read, self.prepare, self.dispatch, self.infer, self.advance_commit]
        if not world.exactly_once:
            self.actions += [self.produce, self.acknowledge]

    def _new_model(self):
        traits = SimpleNamespace(concurrency=self.rng.randint(1, 3))
        return SimpleNamespace(
            traits=traits, identity=ModelIdentity("", str(self.rng.random()), "")
        )

    def step(self):
        if self.dropped and self.rng.random() < 0.05:
            self._notice_loss()
        if self.leaving and not self.commit and self.partitions.settled(self.leaving):
            self._end_revoke()
        if self.world.faulty and self.rng.random() < 0.003:
            self.model = self._new_model()
            self.coordinator.switch(self.model)
        self.rng.choice(self.actions)()
        opened = sum(ledger.open_count for ledger in self.partitions.by_partition.values())
        assert opened <= self.partitions.in_flight_limit, "bounded: in flight"

    def assign(self, partition):
        stored = partition in self.world.commits
        ledger = Ledger(TOPIC, partition, self.world.commit_point(partition), stored=stored)
        self.partitions.open(ledger)

    def begin_revoke(self):
        if not self.leaving and not self.dropped:
            self.leaving = [
                a for a in self.partitions.by_partition.values() if self.rng.random() < 0.6
            ]
            self.coordinator.give_up(self.leaving)

    def _end_revoke(self):
        if not self.dropped:
            self.partitions.close(self.leaving)
            self.world.owner |= dict.fromkeys(ledger.partition for ledger in self.leaving)
            self.leaving = []

    def _notice_loss(self):
        ledgers = list(self.partitions.by_partition.values())
        self.coordinator.give_up(ledgers)
        self.partitions.close(ledgers)
        self.leaving, self.dropped = [], False

    def _start_over(self):
        """From what the broker holds, as after a transaction whose outcome is unknown."""
        self.world.strike(self)
        ledgers = list(self.partitions.by_partition.values())
        self.coordinator.give_up(ledgers)
        self.partitions.close(ledgers)
        staying = [ledger.partition for ledger in ledgers if ledger not in self.leaving]
        if self.leaving:
            self._end_revoke()
        for partition in staying:
            self.assign(partition)

    def read(self):
        if self.leaving or not self.partitions.by_partition:
            return
        ledger = self.rng.choice(list(self.partitions.by_partition.values()))
        log = self.world.logs[ledger.partition]
        unread = [offset for offset in log.offsets if offset >= ledger.next_offset]
        if not unread:
            ledger.reach_end(log.end)
        wanted = unread[: min(self.partitions.room(TOPIC), self.rng.randint(1, 12))]
        records = [Record(TOPIC, ledger.partition, n, None, None, b"") for n in wanted]
        if records and (job := ledger.enter(Records.of(records), self.world.now)):
            parts = job.split(1) if job.size > 1 and self.rng.random() < 0.2 else [job]
            self.preparing += [(part, self.model) for part in parts]

    def prepare(self):
        self.preparing += [(job, self.model) for job in self.coordinator.take_stale()]
        if not self.preparing:
            return
        jobs, model, wanted = [], self.preparing[0][1], self.rng.randint(1, 3)
        while self.preparing and self.preparing[0][1] is model and len(jobs) < wanted:
            jobs.append(self.preparing.popleft()[0])
        truths = self._truths(jobs)
        decoded = DecodedChunk([truth.id for truth in truths], ["text"] * len(truths), {})
        for place, truth in enumerate(truths):
            if truth.kind == "malformed":
                decoded.put(place, Rejection("invalid_json", ""))
            elif truth.kind == "tombstone":
                decoded.put(place, Tombstone(truth.id))
            elif truth.lane != "default":
                decoded.put(place, Ticket(truth.id, "text", lane=truth.lane))
        encoded = [Encoded(range(truth.tokens), False) for truth in truths]
        easy = {n: place for n, place in enumerate(places_of(jobs)) if is_early(truths[n])}
        early = {"early_rows": {n: row for row, n in enumerate(easy)}}
        early["early"] = self._answers(easy.values())
        prepared = Prepared(jobs, decoded, encoded, ["en"] * len(encoded), model, **early)
        self.coordinator.prepared(prepared, self.world.now)

    def dispatch(self):
        if batch := self.coordinator.next_batch(self.world.now):
            size, cost = batch.size, batch.processed_tokens(self.limits.pads)
            assert size <= self.limits.max_batch_size, "bounded: batch size"
            assert size == 1 or cost <= self.limits.max_batch_tokens, "bounded: batch tokens"
            assert len({id(job.model) for job in batch.jobs}) == 1, "one model a batch"
            early = {is_early(truth) for truth in self._truths(batch.jobs)}
            assert early == {batch.reason == "sample"}, "an early answer joins no batch"
            alone = [runs_alone(other) for other in [*self.running, batch]]
            assert len(alone) == 1 or not any(alone), "a suspect runs alone"
            self.running.append(batch)

    def infer(self):
        if not self.running:
            return
        batch = self.running.pop(self.rng.randrange(len(self.running)))
        kinds = {truth.kind for truth in self._truths(batch.jobs)}
        if batch.reason == "sample":
            self._sampled(batch, kills="kills" in kinds)
        elif "kills" in kinds:
            self.world.crash(self)
        elif "raises" in kinds:
            self.coordinator.failed(batch, "Error", out_of_memory=False)
        elif self.world.faulty and batch.size > 1 and self.rng.random() < 0.1:
            self.coordinator.failed(batch, "SlowDownError", out_of_memory=True)
        else:
            self.coordinator.completed(batch, self._answers(places_of(batch.jobs)), 0.01)

    def _sampled(self, batch, kills):
        (place,) = places_of(batch.jobs)
        assert place[1] < self.world.commit_point(place[0]).offset, "a sample is committed"
        self.world.seen["sample"] += 1
        if kills:
            self.world.strike(self)
            self.world.crash(self)
        else:
            self.coordinator.sampled(batch)

    def _answers(self, places):
        scores = [0.5 if self.world.records[place].is_doubtful else 1.0 for place in places]
        return Predictions([list(map(label_of, places))], [scores])

    def produce(self):
        if not self.waiting:
            self.waiting += self.world.outputs_of(self.partitions.take_results())
            for job, _, _ in self.waiting:
                self.acknowledgements.expect(job)
        for _ in range(min(len(self.waiting), self.rng.randint(0, 8))):
            job, _, _ = output = self.waiting.popleft()
            if self.partitions.holds(job.ledger):
                self.producing.append(output)
            else:
                self.acknowledgements.withdraw(job)
        if self.world.now < self.world.leaderless_until:
            return
        for _ in range(min(len(self.producing), self.rng.randint(0, 8))):
            job, topic, records = self.producing.popleft()
            self.world.write(topic, records)
            self.acknowledging.append(job)

    def acknowledge(self):
        """In any order, since each job's records go to brokers of their own."""
        for _ in range(min(len(self.acknowledging), self.rng.randint(0, 8))):
            job = self.acknowledging.pop(self.rng.randrange(len(self.acknowledging)))
            self.acknowledgements.acknowledged(job)
        self.partitions.finish(self.acknowledgements.take_finished())

    def advance_commit(self):
        """Begin, reach the broker, and hear back: each on a step of its own."""
        world = self.world
        if self.commit is None:
            if world.exactly_once:
                made = self.partitions.transaction([TOPIC], self.rng.choice([1, 5, 1000]))
            else:
                made = self.partitions.offsets_commit([TOPIC])
            if made.commit_points:
                # A dropped worker still sends the generation that it last knew.
                generation = None if self.dropped else self.generation
                self.commit = SimpleNamespace(made=made, generation=generation, landed=None)
        elif self.commit.landed is None:
            if world.exactly_once and world.now < world.leaderless_until:
                return
            unlucky = self.forgotten or (world.faulty and self.rng.random() < 0.15)
            self.forgotten = False
            self.commit.landed = self.commit.generation == self.generation and not unlucky
            if self.commit.landed:
                for _, topic, records in world.outputs_of(self.commit.made.jobs):
                    world.write(topic, records)
                for ledger, commit_point in self.commit.made.commit_points.items():
                    world.store(ledger.partition, commit_point)
        elif self.misses_an_answer:
            world.seen["landed unheard"] += self.commit.landed
            if world.exactly_once:
                self._start_over()
            self.partitions.refused(self.commit.made)
            self.commit, self.misses_an_answer = None, False
        else:
            report = self.coordinator.committed if self.commit.landed else self.partitions.refused
            report(self.commit.made)
            self.commit = None

    def _truths(self, jobs):
        return [self.world.records[place] for place in places_of(jobs)]
