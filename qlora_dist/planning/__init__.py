"""Memory estimates, and the choices that follow from them."""
