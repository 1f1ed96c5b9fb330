"""`serve` and `chat`: OpenAI's API and a conversation in the terminal, over the model as it was trained."""
