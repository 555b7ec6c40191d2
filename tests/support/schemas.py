"""Hold real output to schemas/. Each check takes bytes, text or a dict, and returns the dict."""

import functools
import json
from pathlib import Path

from jsonschema import Draft202012Validator

FOLDER = Path(__file__).resolve().parents[2] / "schemas"


@functools.cache
def validator(name):
    schema = json.loads((FOLDER / f"{name}.schema.json").read_text())
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def documented_reasons():
    return validator("dead-letter-headers").schema["properties"]["dlq.reason"]["examples"]


def check_ticket(value):
    return _check("ticket", value)


def check_label(value):
    """Stricter than a reader may be: every key that we write must be in the schema."""
    label = _check("label", value)
    assert label.keys() <= validator("label").schema["properties"].keys()
    assert label["top"][0] == {"label": label["label"], "score": label["confidence"]}
    return label


def check_refused_line(value):
    line = _check("refused-line", value)
    assert line["error"] in documented_reasons()
    return line


def check_dead_letter(headers):
    """Takes a record's list of headers, and returns those of the dead letter as text."""
    ours = [(name, value.decode()) for name, value in headers if name.startswith("dlq.")]
    facts = _check("dead-letter-headers", dict(ours))
    assert len(facts) == len(ours), "a header is repeated"
    assert facts.keys() <= validator("dead-letter-headers").schema["properties"].keys()
    assert facts["dlq.reason"] in documented_reasons()
    return facts


def _check(name, value):
    document = value if isinstance(value, dict) else json.loads(value)
    validator(name).validate(document)
    return document
