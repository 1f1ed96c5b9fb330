"""`convert`: a config of Axolotl, LLaMA-Factory or TRL as ours, with a module for each trainer's own keys."""
