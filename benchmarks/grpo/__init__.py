"""GRPO beside TRL, and what it learns."""
