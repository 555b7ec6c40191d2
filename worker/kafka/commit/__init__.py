"""Producing results and committing offsets, under either guarantee."""
