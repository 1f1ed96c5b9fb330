"""What a run tells its user: progress, metrics and the result."""
