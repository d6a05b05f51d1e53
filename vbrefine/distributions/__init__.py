"""The approximation q: mixtures of transported normals, discrete factors and exponential families."""
