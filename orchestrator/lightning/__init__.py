"""Managed saves for Lightning. Of this package it uses the public names alone."""

from orchestrator.lightning.callback import ManagedCheckpoint

__all__ = ["ManagedCheckpoint"]
