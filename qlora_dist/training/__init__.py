"""Puts the parts together into a training job."""
