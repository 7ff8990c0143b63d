"""One file for each format on disk. Each offers its tensors as pieces."""
