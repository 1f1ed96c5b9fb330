"""The models that a run hands over: its last weights, its best ones, and their upload."""
