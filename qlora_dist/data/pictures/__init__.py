"""Pictures in rows: where they are, which tokens they become, and how an example refers to them."""
