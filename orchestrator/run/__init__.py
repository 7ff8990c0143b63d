"""A run's life: opening it, its epochs and attempts, retention, and stopping."""
