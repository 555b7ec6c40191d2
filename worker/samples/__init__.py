"""Model-written sample tickets in the ten default categories. A few are malformed on purpose."""

from pathlib import Path

SAMPLE_TICKETS = Path(__file__).with_name("tickets.jsonl")
