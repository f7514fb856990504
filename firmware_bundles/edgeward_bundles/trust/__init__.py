"""Signatures and the chain of trust. Only this folder imports `cryptography`, which is heavy."""
