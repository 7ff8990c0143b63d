"""A plug-in for verl. Importing it registers the trainer mode "orchestrator". See docs/verl.md."""

from orchestrator.verl.trainer import OrchestratorTrainer

__all__ = ["OrchestratorTrainer"]
