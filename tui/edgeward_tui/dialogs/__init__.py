"""The questions that come before an action."""
