"""Algorithms that maximise the evidence lower bound (ELBO)."""
