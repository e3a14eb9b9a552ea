"""Fusion: turns a planned program into fewer sweeps, which move fewer bytes.

It knows no kind of op. `recording` lowers each op to sweeps over whole values, `search` picks the sweeps to join,
`joining` and `alignment` write the joined formulas, `profit` says which joins pay, and `batching` lets independent
sweeps share launches. An op that is more than a few sweeps, such as attention or a sort, stays as it is.
"""

from .halves import receive_late
from .messages import lay_out_messages
from .profit import CPU, GPU, Costs
from .side_steps import side_steps
from .steps import Step, fused_steps, locations, unfused_steps

__all__ = [
    "CPU",
    "GPU",
    "Costs",
    "Step",
    "fused_steps",
    "lay_out_messages",
    "locations",
    "receive_late",
    "side_steps",
    "unfused_steps",
]
