"""Conversations through a chat template: which template, where the answers are, and what must not be lost."""
