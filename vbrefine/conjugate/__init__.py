"""Coordinate ascent variational inference (CAVI) with closed-form updates, derived from the log joint.

Start from `solver`. `algebra` and `joint` expand the model in sufficient statistics, `coordinate_ascent` and
`multistart` optimise the factors, and `coreset`, `optima` and `surrogate` reduce the cost of large data.
"""
