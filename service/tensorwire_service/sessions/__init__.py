"""Keeps sessions: their leases, and their saved copies on disk."""
