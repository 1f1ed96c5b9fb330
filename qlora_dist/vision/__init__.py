"""All that images need, from their files to the vision encoder."""
