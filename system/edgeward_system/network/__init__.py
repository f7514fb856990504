"""The way to a controller: straight, or through an HTTP proxy."""
