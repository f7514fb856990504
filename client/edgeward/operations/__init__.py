"""Looking after devices: logs, restarts, support archives and alerts."""
