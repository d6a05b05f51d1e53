"""The model as a batched log density, and the protocols for its optional capabilities."""
