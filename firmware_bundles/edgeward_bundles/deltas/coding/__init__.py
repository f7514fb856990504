"""The ways to code one piece of a target, each with its decoder beside it."""
