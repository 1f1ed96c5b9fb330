"""From examples to updates, micro-batches and tensors."""
