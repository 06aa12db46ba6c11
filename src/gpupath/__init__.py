"""Predict, observe and share the paths between GPUs."""
