"""Copies of a store in other folders and in S3. Internal: `mmreplay.sync` and `open` lead here."""
