"""VART on a DPU, in programmable logic or on AI Engines. Only `runtime` imports the vendor's libraries."""
