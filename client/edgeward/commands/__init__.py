"""The `edgeward` command, a module for each group."""
