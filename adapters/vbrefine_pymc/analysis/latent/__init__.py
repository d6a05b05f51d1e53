"""Derives the structure of a latent Gaussian model from the ops of its log joint, not from its distributions.

`partition` selects the latents and the predictors, `affine` expresses the predictors as a sparse matrix, and
`curvature` finds the pattern of their Hessian. Each raises NotImplementedError for a graph that does not fit.
"""
