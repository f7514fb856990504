"""Finds which part of the base each part of the target resembles. Only the maker of a delta needs this."""
