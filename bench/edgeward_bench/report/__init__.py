"""A run as JUnit and as one page of HTML."""
