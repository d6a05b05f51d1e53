"""One call from start to finish: options, request identity, resumption and the refinement policy."""
