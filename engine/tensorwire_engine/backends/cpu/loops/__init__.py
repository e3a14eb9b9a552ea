"""The fixed set of compiled vector loops. They are independent of any sweep: shapes, strides and scalars are arguments.

Each loop is an instruction of a small interpreter. It performs one step of a formula on a block of rows and columns, 16
columns at a time, and returns the address of the next instruction.
"""
