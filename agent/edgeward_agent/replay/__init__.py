"""The device's end of a bench: staged drives, replays and closed loops. Imported at the first channel."""
