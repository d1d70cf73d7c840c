"""Encoded video and images: the groups that a store keeps them in, and their way to pixels and back."""
