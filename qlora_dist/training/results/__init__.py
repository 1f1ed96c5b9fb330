"""What a run leaves when it ends: its model, its result and its report."""
