"""A fleet described in a file: reading it, planning what differs, and carrying that out."""
