"""One run for each combination of some settings, and which of them is best."""
