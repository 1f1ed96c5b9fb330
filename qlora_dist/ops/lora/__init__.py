"""LoRA layers as autograd functions."""
