"""Simulate an unmodified training script."""
