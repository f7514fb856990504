"""The Edgeward SDK."""
