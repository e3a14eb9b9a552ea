"""Serves Hugging Face models: batches the sequences of many requests into steps over one paged key-value cache."""
