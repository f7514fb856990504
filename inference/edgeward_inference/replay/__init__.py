"""The process that plays a staged drive to a worker, and takes the time."""
