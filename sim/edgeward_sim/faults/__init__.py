"""What can go wrong with a simulated device. Each fault happens beneath the agent, which knows nothing of it."""
