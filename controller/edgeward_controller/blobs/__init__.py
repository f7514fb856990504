"""Files by their digests."""
