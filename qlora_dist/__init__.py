"""QLoRA fine-tuning that gives the same run on one CPU or many GPU nodes."""
