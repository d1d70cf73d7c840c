"""Internal: the work on whole stores behind `inspect`, `verify` and `compact`."""
