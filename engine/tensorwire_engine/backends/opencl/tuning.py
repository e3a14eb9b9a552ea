"""The parameters that adapt kernels to a device. They change the order of sums, and so a result's last bits."""

from __future__ import annotations

from dataclasses import dataclass, field

import pyopencl as cl

from .ptx import nvidia_generation
from .tables import table_of
from .tiles import CPU_TABLE, DEFAULT_TABLE, Loop, Table

_CORE_WORK_PER_ELEMENT = 2
_TENSOR_MAP_DRIVER = 580  # some older assemblers scale a map's strides differently


@dataclass(frozen=True)
class Tuning:
    compute_units: int
    plain_general_kernels: bool = False
    """Whether general kernels skip unrolling and inlining. PoCL then compiles them several times faster."""
    resident_groups: int = 4
    """Work-groups for each compute unit, in a reduction that is cut into parts."""
    tuned_from: int = 2**16
    """Smaller sweeps run in general kernels, which serve every shape and layout."""
    tuned_reductions_from: int = 2**10
    """But a reduction this large gets a tuned kernel, since a general one waits for each of its loads in turn."""
    wide_from: int = 2**31 - 2**16
    """Sweeps that reach this offset use 64-bit indices, which divide slowly."""
    word_bytes: int = 16
    """The widest vector load or store."""
    shared_lines: int = 2
    """Lines in a map's tile where an operand, such as a per-channel one, is the same for all of them."""
    transposing_lanes: int = 4
    """Neighbouring work-items along the lanes, and along the lines, where a map transposes."""
    transposing_lines: int = 16
    longest_walk: int = 16
    """Steps of a work-item along a row, beyond which a reduction with few rows is cut into parts."""
    fewest_steps: int = 8
    """The fewest steps of a work-item in such a part, since merging results costs a few. At least 2."""
    row_steps: int = 6
    """Tiles of a contiguous row that one work-item keeps in registers between walks."""
    columns: int = 16
    """Neighbouring work-items on neighbouring rows, where rows run across memory."""
    fewest_columns: int = 8
    """A small sweep gets by with so few, if it can then run in one launch."""
    row_lanes_from: int = 2**20
    """In a smaller sweep a work-item takes one such row, and not a vector of them: more of them run less code."""
    unrolled_steps: int = 4
    """Steps along a long row whose loads are in flight together."""
    argument_bytes: int = 760
    """pyopencl warns if a kernel's arguments are larger. A tuned kernel takes its table by value, if that fits."""
    tiles: Table = field(default_factory=lambda: DEFAULT_TABLE)
    cores: tuple[Loop, ...] = ()
    """The tensor-core instructions that the device has, the fastest first."""
    has_tensor_maps: bool = False
    """Whether the device has Hopper's copy engine, and a driver on which tensor maps are known to be right."""
    thin_outputs: int = 512
    """With fewer outputs, a product of a few rows would leave most compute units idle in `thin_product`."""
    copied_from: int = 2**22
    """If tensor cores fetch this many elements of an operand, it may first be repacked for vector loads."""
    refused: frozenset[str] = frozenset()
    """The kernels that the driver failed to build, such as `wgmma_attention` or `large mma_core_product`."""

    def cores_for(self, skeleton: str, multiply_adds: int) -> Loop | None:
        if multiply_adds < self.tuned_from * _CORE_WORK_PER_ELEMENT:
            return None
        return next((loop for loop in self.cores if f"{loop}_{skeleton}" not in self.refused), None)


def default_table(device: cl.Device) -> Table:
    return CPU_TABLE if device.type & cl.device_type.CPU else DEFAULT_TABLE


def tuning_for(device: cl.Device) -> Tuning:
    generation, is_cpu = nvidia_generation(device), bool(device.type & cl.device_type.CPU)
    return Tuning(
        device.max_compute_units,
        plain_general_kernels=is_cpu,
        tuned_reductions_from=Tuning.tuned_from if is_cpu else Tuning.tuned_reductions_from,
        tiles=table_of(device.name, default_table(device)),
        cores=("wgmma", "mma") if generation == 90 else ("mma",) if generation >= 80 else (),
        has_tensor_maps=generation == 90 and int(device.driver_version.partition(".")[0]) >= _TENSOR_MAP_DRIVER,
    )
