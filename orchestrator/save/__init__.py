"""From the live state to a commit. Start at `plan.py`."""
