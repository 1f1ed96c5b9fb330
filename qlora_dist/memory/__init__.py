"""Memory estimates, and the plans that follow from them."""
