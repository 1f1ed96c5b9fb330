"""From what `--dataset` names to a stream of rows."""
