"""The plans that a Checkpointer runs, each with the work behind its steps."""
