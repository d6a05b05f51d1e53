"""The checks that follow a fit: cross-validation, the evidence, and simulation-based calibration.

Each is a thin layer over `refine_many` or a result tree, and uses ArviZ where ArviZ has the algorithm.
"""
