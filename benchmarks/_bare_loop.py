"""The baseline of `host`: consume, parse and produce a whole label. It tokenizes nothing."""

import sys

import orjson
from confluent_kafka import Consumer, KafkaError, Message, Producer

_TOP = [{"label": name, "score": 0.1} for name in ("account", "billing", "complaint")]
_MODEL = {"name": "support-tickets", "digest": "0" * 12, "engine": "null"}


def delivered(error: KafkaError | None, _: Message) -> None:
    if error:
        sys.exit(error.str())


def main(brokers: str, input_topic: str, output_topic: str) -> None:
    shared = {"bootstrap.servers": brokers}
    fetching = {"auto.offset.reset": "earliest", "fetch.queue.backoff.ms": 20}
    consumer = Consumer(shared | fetching | {"group.id": input_topic, "fetch.wait.max.ms": 200})
    producer = Producer(shared | {"enable.idempotence": True, "queue.buffering.max.messages": 0})
    consumer.subscribe([input_topic])
    while True:
        for message in consumer.consume(1024, 0.02):
            if message.error():
                continue
            ticket = orjson.loads(message.value())
            label = {
                "schema": 1,
                "id": ticket["id"],
                "label": "account",
                "confidence": 0.1,
                "top": _TOP,
                "needs_review": False,
                "truncated": False,
                "model": _MODEL,
                "source": {
                    "topic": input_topic,
                    "partition": message.partition(),
                    "offset": message.offset(),
                    "timestamp_ms": message.timestamp()[1],
                },
            }
            value, headers = orjson.dumps(label), message.headers()
            producer.produce(
                output_topic, value, ticket["id"], headers=headers, on_delivery=delivered
            )
        producer.poll(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
