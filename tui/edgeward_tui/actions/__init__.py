"""What an operator can do. Each action asks its question, and makes one SDK call."""
