"""How a rank starts: it meets its peers, starts its card, and proves the network between them."""
