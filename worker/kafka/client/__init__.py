"""Client settings, cluster checks, and what Kafka's errors mean."""
