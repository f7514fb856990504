"""What a device is and how it fares, read from the files under a root folder (`/` on a real device)."""
