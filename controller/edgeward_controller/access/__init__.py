"""Who may do what: tokens, certificates and the chain of trust."""
