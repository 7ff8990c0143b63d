"""Loads a checkpoint into the live state. Start at `plan.py`."""
