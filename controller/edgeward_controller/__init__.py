"""The controller: inventory, broker, blobs and API."""
