"""The agent as a service. All here runs on a bare Python, before any library is installed and when one is broken.

A device keeps the launcher of its first install for years, so what it shares with later agents is frozen: the layout,
the switch record, the exit statuses and the notifications.
"""
