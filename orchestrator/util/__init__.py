"""Plumbing that knows nothing of checkpoints: threads, waits and units."""
