"""The demo's model and pictures."""
