"""`python -m qlora_dist.kto` is `qlora-dist kto`, in the form that `accelerate launch -m` and `torchrun -m` start."""

from qlora_dist.cli import main

if __name__ == "__main__":
    main("kto")
