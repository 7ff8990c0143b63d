"""One file for each way of training. Each offers a live model's state as pieces."""
