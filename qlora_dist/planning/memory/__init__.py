"""What a run takes of a rank's memory."""
