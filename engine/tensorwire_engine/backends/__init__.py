"""The back ends. Each runs sweeps on one kind of device, and knows neither the primitives nor another back end."""
