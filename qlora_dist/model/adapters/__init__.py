"""LoRA adapters and their first values."""
