"""The OpenCL engine: kernel skeletons (map, reduce, product and others), completed by a sweep's formulas."""

from .discovery import find_devices, unusable_devices
from .measuring import tune

__all__ = ["find_devices", "tune", "unusable_devices"]
