"""Loads an overlay. This runs in a short-lived process, as a vendor call can hang or abort."""
