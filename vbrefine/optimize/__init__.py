"""Optimisers that know nothing of models: L-BFGS, Newton's method, Anderson mixing and SOAP."""
