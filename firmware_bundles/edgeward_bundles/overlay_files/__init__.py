"""An overlay as people keep it: an image with companion files beside it."""
