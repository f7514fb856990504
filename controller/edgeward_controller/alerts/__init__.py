"""Alerts: rules, their evaluation, silences and webhooks."""
