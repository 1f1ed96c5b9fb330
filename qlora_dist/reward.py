"""`python -m qlora_dist.reward` is `qlora-dist reward`, as `accelerate launch -m` and `torchrun -m` start it."""

from qlora_dist.cli import main

if __name__ == "__main__":
    main("reward")
