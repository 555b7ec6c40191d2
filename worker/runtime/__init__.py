"""The threads around the loop, and the parts that put a worker together."""
