"""Turns a bundle.toml or a bare model into a bundle."""

from edgeward_system.privacy import silence_runtimes

silence_runtimes()
