"""The `edgeward-agent` command."""
