"""Models that see: their families, their processor, and their tower beside the decoder."""
