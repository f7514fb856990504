"""What simulated DPUs, GPUs and NPUs share: their faults, their pace and how busy they are."""
