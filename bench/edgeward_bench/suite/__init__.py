"""`edgeward bench`: runs a suite, keeps what its tests measure, and judges that against a baseline."""
