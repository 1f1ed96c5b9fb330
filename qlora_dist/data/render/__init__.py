"""Renders a row into token ids and a loss mask."""
