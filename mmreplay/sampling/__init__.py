"""Turning a request into a batch."""
