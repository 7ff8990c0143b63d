"""`Checkpointer.publish`: its plan, and the steps of that."""
