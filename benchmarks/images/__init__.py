"""Training on images, beside TRL."""
