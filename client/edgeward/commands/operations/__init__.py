"""Commands that look after devices."""
