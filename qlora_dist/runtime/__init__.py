"""The process and its peers."""
