"""Detections against labels, and against each other."""
