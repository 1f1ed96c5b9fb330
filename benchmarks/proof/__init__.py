"""One real fine-tune by qlora-dist and by stock TRL, judged alike: `python -m benchmarks.proof --help`."""
