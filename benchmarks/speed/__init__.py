"""Training speed and peak memory, beside TRL, Axolotl and Unsloth: `python -m benchmarks.speed --help`."""
