"""The back ends. Each runs sweeps on one type of device, and knows nothing of the primitives."""
