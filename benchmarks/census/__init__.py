"""Every architecture that transformers knows, shrunken, through `sft` and `merge`."""
