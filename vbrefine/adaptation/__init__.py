"""Tunes a sampler from its draws: transports, proposals, step sizes, trajectory lengths and temperatures."""
