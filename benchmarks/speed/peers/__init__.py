"""One training run of each peer. These run in the peer's own environment, so none imports qlora_dist."""
