"""Makes the proof of a bundle: its inputs, and what the reference answers to them."""
