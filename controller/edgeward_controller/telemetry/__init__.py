"""Samples and events from devices."""
