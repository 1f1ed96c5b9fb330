"""Decoding: requests and their sampling, and the schedulers that batch them."""
