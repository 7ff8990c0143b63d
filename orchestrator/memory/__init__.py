"""Snapshots in the keepers' memory: finding the newest, reading it, and committing it at last."""
