"""Internal: the files of a store, and the processes that write and read them."""
