"""Weight files: reading, loading and saving them a part at a time."""
