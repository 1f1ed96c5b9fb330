"""This process: its launcher, device, memory, files and logs."""
