"""Regions, pieces and dtypes, and moving tensors between devices."""
