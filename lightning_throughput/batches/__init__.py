"""Exact counts from batches of any layout."""
