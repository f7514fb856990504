"""Simulated programmable logic, with the kernel, dfx-mgr and PYNQ above it."""
