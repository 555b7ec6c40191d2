"""Every setting, declared once, in groups. A command takes the groups that it needs."""

from dataclasses import dataclass, field

from worker.settings.batching import BatchingSettings
from worker.settings.kafka import KafkaSettings
from worker.settings.messages import MessageSettings
from worker.settings.model import ModelSettings
from worker.settings.running import RunSettings
from worker.settings.telemetry import TelemetrySettings


@dataclass(frozen=True)
class Settings:
    kafka: KafkaSettings = field(default_factory=KafkaSettings)
    messages: MessageSettings = field(default_factory=MessageSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    batching: BatchingSettings = field(default_factory=BatchingSettings)
    run: RunSettings = field(default_factory=RunSettings)
    telemetry: TelemetrySettings = field(default_factory=TelemetrySettings)

    @property
    def input_topics(self) -> tuple[str, ...]:
        """Every topic that the worker reads, those of its lanes included."""
        of_lanes = [topic for lane in self.batching.lanes() for topic in lane.topics]
        return tuple(dict.fromkeys([*self.kafka.input_topic, *of_lanes]))
