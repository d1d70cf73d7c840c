"""What a training loop puts around a buffer."""
