"""`sample` and `patch_pymc`: `refine` behind the interface of `pm.sample`.

It may import `api` and the layers below it.
"""
