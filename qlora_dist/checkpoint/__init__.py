"""The stored state of a run, which belongs to no strategy."""
