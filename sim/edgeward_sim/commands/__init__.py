"""`edgeward sim` and `edgeward demo`."""
