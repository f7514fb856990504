"""The output layouts of detectors and segmenters, a family to a module."""
