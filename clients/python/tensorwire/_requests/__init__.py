"""Batches queued work into requests, and sends those in order."""
