"""Who does what, and when.

A rank builds a `Plan` (plan.py), and runs its share of it (runner.py) within a `Session`. It talks
over a `Link` to the coordinator's `Scheduler`, which knows only the plan's `Dag`.
"""
