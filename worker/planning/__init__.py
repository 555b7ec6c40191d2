"""Measure a device, derive limits from a latency budget, and plan replicas for a day's load."""
