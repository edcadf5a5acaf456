"""`WeightMapping`: a port's result as a value, which holds at any depth and width.

`deriving` makes one from what a matcher found, and `resolving` applies one to the names and shapes
of a file and a model. Both go through `moves`. `forward` then loads, and `backward` exports.
"""
