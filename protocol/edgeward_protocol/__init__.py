"""Messages, topics, capabilities, selectors and errors: pure data, no I/O."""

__version__ = "0.2.0"
