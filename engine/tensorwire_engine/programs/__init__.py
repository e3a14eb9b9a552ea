"""Programs: many ops as one primitive. Their contract, the functions that write them, and the passes that plan them."""

from .kinds import register
from .model import Program

register(Program)
