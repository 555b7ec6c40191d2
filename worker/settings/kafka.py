from dataclasses import dataclass

from worker.settings.declare import setting


@dataclass(frozen=True)
class KafkaSettings:
    """Kafka"""

    brokers: str = setting("localhost:9092", "Bootstrap servers.", metavar="HOST:PORT,...")
    input_topic: tuple[str, ...] = setting(("tickets",), "Where tickets arrive.", metavar="TOPIC")
    output_topic: str = setting("tickets.labels", "Where labels go.", metavar="TOPIC")
    dlq_topic: str = setting("tickets.dlq", "Where dead letters go.", metavar="TOPIC")
    group: str = setting("ticket-worker", "The consumer group.", metavar="NAME")
    kafka_property: tuple[str, ...] = setting(
        (),
        "A librdkafka property for every client, or for one kind with a `consumer.` or "
        "`producer.` prefix.",
        metavar="KEY=VALUE",
        short_flag="-X",
        separator="\n",
        secret=True,
    )
    kafka_config: str | None = setting(None, "A file of librdkafka properties.", metavar="FILE")
