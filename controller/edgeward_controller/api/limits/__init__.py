"""How large and how frequent requests may be, for each caller."""
