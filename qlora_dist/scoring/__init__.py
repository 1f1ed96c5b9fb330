"""Scores of generated answers, and whether two sets of them differ."""
