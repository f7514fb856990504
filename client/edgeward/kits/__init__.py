"""Makes kits of the agent, on the operator's machine."""
