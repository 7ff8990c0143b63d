"""From a checkpoint to the live state. Start at `plan.py`."""
