"""One group of routes a module. Each lists them in `ROUTES`, and all are mounted under /v1."""
