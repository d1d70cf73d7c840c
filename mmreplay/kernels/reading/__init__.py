"""Choosing steps, and copying their rows into a batch."""
