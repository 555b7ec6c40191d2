"""Which topics get a copy of a ticket."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from worker.delivery.columns import Places
from worker.delivery.job import Job
from worker.delivery.records import Tombstone
from worker.delivery.review import Reasons, Review
from worker.errors import UsageError
from worker.settings.kafka import KafkaSettings

_LISTED = 30


class Routes:
    def __init__(self, kafka: KafkaSettings) -> None:
        self.topics = kafka.routed_topics
        self._by_label = dict(kafka.route)
        self._review_topic = kafka.review_topic

    def check(self, labels: Collection[str]) -> None:
        """A route that no ticket can take is a mistake, and its queue would stay empty."""
        if unknown := [label for label in self._by_label if label not in labels]:
            known = ", ".join([*labels][:_LISTED]) + " and more" * (len(labels) > _LISTED)
            raise UsageError(
                f"--route names {', '.join(map(repr, unknown))}, which the model lacks. Its labels "
                f"are {known}."
            )

    def topic_for(self, label: str, reasons: Reasons) -> str | None:
        return self._review_topic if reasons and self._review_topic else self._by_label.get(label)

    def of(self, job: Job, review: Review) -> Mapping[str, Places]:
        """The records of a finished job that each topic gets."""
        if isinstance(job.unlabelled, Tombstone):
            return dict.fromkeys(self.topics, (0,))  # nobody remembers where its copies went
        if job.unlabelled or not job.predictions:
            return {}
        reasons = review.of(job) or [()] * job.size
        places = defaultdict(list)
        for place, topic in enumerate(map(self.topic_for, job.predictions.names[0], reasons)):
            if topic:
                places[topic].append(place)
        return places
