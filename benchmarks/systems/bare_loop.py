"""The least that a worker could do: consume, parse, tokenize and produce. `host` starts it."""

import sys

import orjson
from confluent_kafka import Consumer, Producer

from worker.models.model import open_model
from worker.settings.model import ModelSettings


def main(brokers: str, input_topic: str, output_topic: str) -> None:
    tokenizer = open_model(ModelSettings()).tokenizer
    shared = {"bootstrap.servers": brokers}
    fetching = {"auto.offset.reset": "earliest", "fetch.queue.backoff.ms": 20}
    consumer = Consumer(shared | fetching | {"group.id": input_topic})
    producer = Producer(shared | {"enable.idempotence": True})
    consumer.subscribe([input_topic])
    while True:
        tickets = [orjson.loads(m.value()) for m in consumer.consume(1000, 0.02) if not m.error()]
        for ticket, tokens in zip(
            tickets, tokenizer.encode([ticket["text"] for ticket in tickets]), strict=True
        ):
            value = orjson.dumps({"id": ticket["id"], "tokens": len(tokens.token_ids)})
            producer.produce(output_topic, value, ticket["id"])
        producer.poll(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
