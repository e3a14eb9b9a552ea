"""The contract of each kind."""
