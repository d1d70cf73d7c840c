"""Values that `update` has replaced, from when they are written until they are folded into their columns."""
