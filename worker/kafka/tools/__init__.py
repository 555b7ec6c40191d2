"""What the commands around the worker do: read, publish, replay and inspect."""
