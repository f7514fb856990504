"""`edgeward agent`."""
