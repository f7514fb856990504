"""Simulated boards under the real agent, and the demo."""
