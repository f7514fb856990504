"""A controller, a simulated fleet and a real model, from one command."""
