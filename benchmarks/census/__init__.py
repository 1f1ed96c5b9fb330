"""Every architecture that transformers knows, shrunken, through `sft`, `merge`, sampling, `grpo` and `reward`."""
