"""Drives the Vitis AI quantizer and compiler."""
