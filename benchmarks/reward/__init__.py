"""A reward model's training beside TRL's RewardTrainer."""
