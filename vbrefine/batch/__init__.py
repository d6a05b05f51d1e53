"""`refine_many`: one model over many data sets, in local processes or on a Dask cluster.

It may import `api` and the layers below it.
"""
