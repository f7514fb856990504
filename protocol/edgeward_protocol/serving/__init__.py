"""Tensors, results and proofs, and how they reach a worker."""
