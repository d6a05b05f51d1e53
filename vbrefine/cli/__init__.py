"""The `vbrefine` command: `run`, `report` and `summary`.

`main` and `arguments` import no numerical library, so that `--help` is fast.
"""
