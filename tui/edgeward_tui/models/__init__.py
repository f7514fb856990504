"""What the screens show, as plain classes and functions that know no terminal."""
