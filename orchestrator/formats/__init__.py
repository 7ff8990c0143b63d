"""Readers of each checkpoint format. Every reader offers its tensors as pieces."""
