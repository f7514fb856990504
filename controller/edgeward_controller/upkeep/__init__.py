"""What an operator does to a controller's data: backups, moves and collecting blobs."""
