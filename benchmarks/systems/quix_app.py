"""Quix Streams, at-least-once. The benchmark runs a one-thread replica for each core."""

import sys
import time

from quixstreams import Application

from benchmarks.systems.labeller import load_labeller

if __name__ == "__main__":
    model, brokers, input_topic, output_topic = sys.argv[1:]
    label = load_labeller(model)
    app = Application(
        broker_address=brokers,
        consumer_group=input_topic,
        auto_offset_reset="earliest",
        consumer_extra_config={"heartbeat.interval.ms": 500},
        loglevel="WARNING",
    )
    tickets = app.dataframe(app.topic(input_topic))
    labels = tickets.apply(lambda ticket: {"id": ticket["id"], "label": label(ticket["text"])})
    # Its output would otherwise keep the input's timestamp, and the benchmark times by it.
    labels = labels.set_timestamp(lambda *_: int(time.time() * 1000))
    labels.to_topic(app.topic(output_topic))
    app.run()
