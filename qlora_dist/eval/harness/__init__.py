"""lm-evaluation-harness: its tasks, their requests as tokens, and their scores. Only these modules import it."""
