"""A module for each kind of variant; `kinds` chooses among them."""
