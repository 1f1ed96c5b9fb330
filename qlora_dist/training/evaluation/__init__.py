"""A run judges itself as it goes: evaluations, the best of them, and when to stop."""
