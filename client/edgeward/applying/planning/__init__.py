"""From what a file wants and what a fleet is to the steps between them. Pure functions."""
