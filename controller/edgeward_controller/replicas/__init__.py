"""Several controllers on one database, store and broker."""
