"""Bijections with Jacobians and pullbacks, which compose into the transport of an approximation."""
