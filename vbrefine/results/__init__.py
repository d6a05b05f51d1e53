"""Builds the result tree, and answers queries about it."""
