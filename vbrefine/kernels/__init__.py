"""Markov transition kernels that advance a batch of chains in lock-step."""
