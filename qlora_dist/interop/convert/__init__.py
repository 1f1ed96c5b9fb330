"""Another trainer's config file as ours. `mapping` is the data, and docs/migrating.md is made from it."""
