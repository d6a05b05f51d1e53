"""The Gaussian approximation of many latents given a few hyperparameters, by sparse linear algebra.

`sites` approximates the density by a quadratic in the predictors, `assembly` turns that into a precision
matrix, and `cholesky` factorises it in the order that `ordering` chose. `conditional_map` wraps the factors,
and `conditional` builds them for any hyperparameters. `distribution` and `truncation` define q.
"""
