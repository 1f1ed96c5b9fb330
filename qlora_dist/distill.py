"""`python -m qlora_dist.distill` is `qlora-dist distill`, in the form that launchers start with `-m`."""

from qlora_dist.cli import main

if __name__ == "__main__":
    main("distill")
