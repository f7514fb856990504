"""Deltas that know tensors. This module imports nothing, since most of the package needs NumPy and zstandard.

`making.make_delta` runs on the controller. A device runs `applying.apply_delta` in a process of its own:
`python -m edgeward_bundles.deltas BASE DELTA OUT`.

Two modules are light enough for the supervisor. `support.can_apply_deltas()` says whether this device has the libraries
(32-bit Arm may not), without importing them. `format.read_header` says which files a delta is between.
"""
