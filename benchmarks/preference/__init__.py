"""DPO beside TRL: speed, memory, and held-out accuracy as plain transformers judges it."""
