"""Cameras and files that feed workloads, and what the workloads see in them."""
