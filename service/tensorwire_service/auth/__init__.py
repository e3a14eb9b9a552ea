"""Decides who may use the server."""
