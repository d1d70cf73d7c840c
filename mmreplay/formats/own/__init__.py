"""Reads our own exports back."""
