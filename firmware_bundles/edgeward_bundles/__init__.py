"""Manifests, model readers, signatures and matching."""
