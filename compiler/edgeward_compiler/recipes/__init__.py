"""What an author writes: bundle.toml and labels."""
