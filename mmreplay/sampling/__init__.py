"""Internal: choosing ids, walking windows over them, and gathering batches."""
