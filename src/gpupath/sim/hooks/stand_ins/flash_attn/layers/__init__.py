"""Only so that imports of it succeed."""
