"""The results, as tables and as a chart."""
