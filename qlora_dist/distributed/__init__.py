"""The process group, and the strategies that spread a model over its ranks."""
