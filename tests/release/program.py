"""A user's program, written against release 0.1.0. Never adapt it to a later one.

python -m tests.release.program CHECKPOINT
"""

import dataclasses
import sys

from worker.api import Label, Refused, TextClassifier, UsageError, classify, create_worker
from worker.errors import StopError

CPU = {"device": "cpu", "threads": 1}
CHECKSUM = "tests.release.engines:Checksum"


def label_topic(**settings):
    """Label what the topic holds, and return the worker."""
    worker = create_worker(**{"until": "end", "http_port": 0} | CPU | settings)
    worker.run()
    return worker


def main(checkpoint):
    texts = ["Where is my parcel?", "<p>Café <b>closed</b> \ud83d</p>", "long " * 200, " "]
    own = TextClassifier(model=checkpoint, engine=CHECKSUM, top_k=2, min_confidence=0.8, **CPU)
    print(own.model.name, own.model.digest, own.model.engine)
    for result in own.classify(iter(texts)):
        if isinstance(result, Refused):
            print("refused", result.reason, bool(result.detail))
            continue
        label, confidence, top, needs_review, truncated, labels = dataclasses.astuple(result)[:6]
        assert type(confidence) is float
        top = [(name, round(score, 4)) for name, score in top]
        print(label, round(confidence, 4), top, needs_review, truncated, labels)

    texts = ["Please send me my widget for March.", "This is poison.", "I forgot my password."]
    for result in classify(texts, engine="tests.release.engines:Censor", **CPU):
        print(result.label if isinstance(result, Label) else result.reason)

    for wrong in ({"top_k": 0}, {"brokers": "localhost"}, {"no_such_setting": 1}):
        try:
            TextClassifier(**wrong)
        except StopError as error:
            print(isinstance(error, UsageError), error.exit_status)


if __name__ == "__main__":
    main(sys.argv[1])
