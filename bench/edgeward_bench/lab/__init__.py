"""Power and console of the boards in a lab, and of simulated ones."""
