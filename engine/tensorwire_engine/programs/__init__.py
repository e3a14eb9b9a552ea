"""Programs, which are many ops as one primitive: their contract, the functions that build them, and their passes."""

from .kinds import register
from .model import Program

register(Program)
