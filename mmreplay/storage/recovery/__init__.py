"""Finding out what a store holds after a crash, a copy or damage. Nothing here writes."""
