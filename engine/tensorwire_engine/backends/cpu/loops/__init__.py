"""The fixed set of compiled inner loops. They know no sweep: shapes, strides and numbers reach them as data.

A loop is an instruction of a small interpreter. It does one step of a formula on a block of rows and columns, 16
columns at a time, and returns the address of the next instruction.
"""
