"""Reading a store, without locks."""
