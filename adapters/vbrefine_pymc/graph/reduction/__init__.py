"""Rewrites the sums over rows in a log joint into exact, cheaper forms that depend on the data's values.

`reducer.reduce_graph` is the entry point. It expands each sum into monomials. A squared residual becomes a QR
factor, and any other monomial is computed once for each distinct row that it reads, in tiles if many remain.
"""
