"""From a model's name to a trainable model."""
