"""What the formats of named arrays share."""
