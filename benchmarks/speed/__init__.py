"""Training speed and peak memory, beside its peers: `python -m benchmarks.speed --help`.

The loss is on completions only. A run whose tokens, updates or trained weights differ from the others' is
refused, and the report says so if the first losses differ. Memory is a rank's peak resident size.

Each peer has an environment of its own with the same torch, and trains through its own trainer, uncompiled
and with telemetry off. contenders.py has its fastest settings, and peers/ what it needs to run the same job
on a CPU. Unsloth would load 16-bit weights whenever they fit, and calls that faster, so launch.py holds it to
4 bits. LLaMA-Factory's padding to 8 tokens has no switch.
"""
