"""From a row to token ids, with the answers marked."""
