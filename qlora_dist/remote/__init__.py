"""Object stores, through fsspec: a run's snapshots, its lease and its uploads, and inputs that are URLs."""
