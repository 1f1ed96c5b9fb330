"""`generate`: a model's answers to prompts or a reward model's scores, as a job that goes on after a kill."""
