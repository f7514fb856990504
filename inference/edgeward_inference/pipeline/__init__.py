"""From sources, through shared memory and the workers, to results."""
