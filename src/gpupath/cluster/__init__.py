"""GPUs, NICs, switches, links and routes."""
