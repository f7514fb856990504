"""The fleet as Prometheus reads it."""
