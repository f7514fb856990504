"""The fleet as it is now, kept in memory for viewers and followed from the inventory."""
