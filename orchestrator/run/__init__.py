"""A run's life: opening it, its generations and attempts, retention, and stopping."""
