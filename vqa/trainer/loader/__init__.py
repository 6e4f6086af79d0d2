"""Rows of the store, as batches."""
