"""Tokenised examples on disk, built once for the same inputs."""
