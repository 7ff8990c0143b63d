"""`resume=True`: another tool's training state, put into the terms of our own format."""
