"""Putting a worker together: the service, signals, reloads, and the run without Kafka."""
