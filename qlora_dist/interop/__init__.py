"""Python objects as flags: tables in memory, functions, and the configs of TRL and peft."""
