"""Reinforcement learning on the engine: rollouts, their tools and their rewards; teachers and retained sets."""
