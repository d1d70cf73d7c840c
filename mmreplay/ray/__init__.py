"""A buffer over several machines, and stores as Ray datasets."""
