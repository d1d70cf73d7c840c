"""Adding to a partition, and making that durable."""
