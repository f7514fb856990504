"""The database, which is the truth about the fleet."""
