"""The SDK for smart cameras: sources, results, pictures and consumers."""
