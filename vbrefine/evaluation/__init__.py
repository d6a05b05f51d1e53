"""Counts, caches and distributes the evaluations of a target."""
