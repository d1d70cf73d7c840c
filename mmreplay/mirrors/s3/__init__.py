"""A store in S3: how its objects are laid out, written and read."""
