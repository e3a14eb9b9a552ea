"""Turns a primitive into launches: formulas, sweeps, their scheduling, and what a back end must offer."""
