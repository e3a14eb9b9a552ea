"""Writes the engine's machine code, as LLVM IR. Shapes, strides and scalars reach all of it as data.

`nest` writes a whole loop nest for one large sweep. Small sweeps share a fixed set of vector loops instead: each is an
instruction of `interpreter`, performs one step of a formula on a block, and returns the next instruction's address.
"""
