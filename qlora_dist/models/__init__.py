"""From a model's name to a quantised model with LoRA adapters."""
