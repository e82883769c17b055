"""A job's config: the schema of its keys, and their validation."""
