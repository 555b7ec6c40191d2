"""Other systems that label a stream, each run as a process of its own."""
