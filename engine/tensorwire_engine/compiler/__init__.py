"""Turns a primitive into launches: formulas, sweeps, their scheduling, and the interface of a back end."""
