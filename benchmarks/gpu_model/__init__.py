"""A model of one micro-batch on an H100, from traces of the real code. Nothing here is a measurement."""
