"""`python -m qlora_dist.reward` is `qlora-dist reward`, in the form that `accelerate launch -m` and `torchrun -m` start."""

from qlora_dist.cli import main

if __name__ == "__main__":
    main("reward")
