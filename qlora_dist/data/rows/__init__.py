"""What a row means: its columns, its messages and their values."""
