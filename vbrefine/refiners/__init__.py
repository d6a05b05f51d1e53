"""Drivers that turn an approximation into checked draws: importance sampling, MCMC and SMC."""
