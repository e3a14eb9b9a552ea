"""Sends HTTP requests and reads their responses."""
