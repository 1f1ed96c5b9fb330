"""What the fast step changes in a model."""
