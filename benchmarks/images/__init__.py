"""Training on pictures, beside TRL."""
