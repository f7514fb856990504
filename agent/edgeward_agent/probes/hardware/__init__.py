"""One probe for each kind of silicon."""
