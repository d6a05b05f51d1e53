"""Pareto-smoothed importance sampling, ESS, R-hat and resampling, vectorised over quantities."""
