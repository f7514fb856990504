"""The files of a simulated machine, as pure functions from a board to paths and contents."""

Files = dict[str, str | bytes]
"""By path under the root. A path that ends in `/` is an empty folder."""
