"""Starts a process on the virtual GPU."""
