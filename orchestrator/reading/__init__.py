"""Checkpoints as torch tensors, outside any job: `read`, `follow`, and the way out to DCP."""
