"""Managed saves for the Hugging Face `Trainer`.

The Trainer has no public hook for saving, so this overrides its private methods, which we call its
hooks. Of this package it uses the public names, as any other integration could, and `storage`.
"""

from orchestrator import CheckpointError

try:
    from transformers import Trainer  # noqa: F401
except ImportError as error:
    raise CheckpointError(
        'orchestrator.hf needs transformers. In your clone, run: pip install ".[hf]"'
    ) from error

from orchestrator.hf.trainer import ManagedSaves

__all__ = ["ManagedSaves"]
