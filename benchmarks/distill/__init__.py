"""Distillation beside TRL, what it learns, and what a retained set keeps."""
