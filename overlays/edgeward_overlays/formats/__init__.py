"""Readers of overlay files. None trusts a length, and none loads more of a file than it needs."""
