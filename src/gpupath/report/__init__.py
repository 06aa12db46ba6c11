"""Renders results: terminal, JSON, HTML and Perfetto."""
