"""Time-sharing of GPUs: the daemon, its clients, and the start of programs under it."""
