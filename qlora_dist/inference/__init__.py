"""Using a trained model: its loss on a data set, and its answers."""
