"""Showing pictures to the model: decoded ahead, put through the tower once, and laid over their placeholders."""
