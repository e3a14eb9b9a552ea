"""The compiler passes over a program's graph, which `nodes.py` defines.

`inlining.py` builds the graph, with `precision.py`, `casts.py` and `concats.py`. `training.py` differentiates it, with
`expansion.py` and `accumulation.py`. `../planning.py` runs the rest in order.
"""
