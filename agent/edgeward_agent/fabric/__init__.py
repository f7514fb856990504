"""The programmable logic: what is in it, and who may share it."""
