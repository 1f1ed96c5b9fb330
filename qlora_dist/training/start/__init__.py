"""What is settled as a run starts: open settings, the tokenizer, its inputs, and a longer life."""
