"""The commands around a run: evaluate, generate, doctor, plan, sweep and convert."""
