"""From one model to a folder with a variant for each kind of silicon."""
