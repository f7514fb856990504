"""The supervisor's part in sources. A device that has none never imports it."""
