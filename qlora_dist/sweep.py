"""`python -m qlora_dist.sweep`, for the launchers."""

from qlora_dist.cli import main

if __name__ == "__main__":
    main("sweep")
