"""Tunes a source: finds the cheapest settings that give the counts of every frame, on footage of its camera."""
