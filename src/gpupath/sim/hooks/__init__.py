"""Runs in a live rank, in the user's own Python. Imports only the standard library and torch."""

# The variable that holds a rank's settings, as JSON.
SETTINGS_VARIABLE = "GPUPATH_RANK"
