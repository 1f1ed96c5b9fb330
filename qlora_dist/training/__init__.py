"""The trainer: the schedule, evaluation, checkpoints and logs around the engine."""
