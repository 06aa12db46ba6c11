"""Turns a row of data/training.csv into the command that runs it again."""
