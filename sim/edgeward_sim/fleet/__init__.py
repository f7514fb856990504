"""Simulated machines under the real agent."""
