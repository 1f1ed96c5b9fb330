"""Settings of the commands that don't train."""
