"""`python -m qlora_dist.dpo` is `qlora-dist dpo`, in the form that `accelerate launch -m` and `torchrun -m` start."""

from qlora_dist.cli import main

if __name__ == "__main__":
    main("dpo")
