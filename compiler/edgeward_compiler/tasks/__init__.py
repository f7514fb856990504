"""Makes the task of a bundle."""
