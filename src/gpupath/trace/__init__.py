"""Reads what a real job left behind, and explains it."""
