"""Ways to run any family's encoder module, and to compare them."""
