"""The launcher: the service's main process, which starts agents and judges new ones."""
