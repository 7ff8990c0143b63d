"""Lists what is saved: models, optimizers and non-tensor state. Start at `training_state.py`."""
