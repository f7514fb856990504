"""Pictures to tensors, and tensors to labelled results."""
