"""Values that `update` has replaced. Each step has a pointer to the slot with its newest value."""
