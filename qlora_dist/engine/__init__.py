"""The engine: a loaded, sharded model with its optimizer and its memory plan."""
