"""The supervisor that runs on each device."""
