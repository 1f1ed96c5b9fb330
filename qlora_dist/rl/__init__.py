"""Reinforcement learning on the engine: rollouts, their tools, their rewards and their reference."""
