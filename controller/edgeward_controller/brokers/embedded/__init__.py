"""aMQTT, which needs nothing installed."""
