"""The engine behind tensorwire. Its modules are internal: applications use the `tensorwire` package or the HTTP API."""

__version__ = "0.1.0"
