"""Counts what workloads do, and turns that and the sensors into samples."""
