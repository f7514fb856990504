"""The vendors' drivers, tools and libraries, as a simulated machine has them."""
