"""What a rank reuses from one save to the next."""

from collections.abc import Sequence

from orchestrator.libraries.model_files import ModelFiles
from orchestrator.save.assignment import Offers
from orchestrator.save.buffer import SnapshotBuffer
from orchestrator.save.overlap import StepGuard
from orchestrator.state.training_state import TrainingState
from orchestrator.tensors.info import TensorInfo


class Workspace:
    def __init__(
        self, state: TrainingState, tokenizer_files: dict[str, bytes], budget: int | None
    ) -> None:
        self.state = state
        self.tokenizer_files = tokenizer_files
        self.buffer = SnapshotBuffer(budget)
        self.step_guard = StepGuard(state.torch_optimizers)
        # Saves and exports offer different tensors, and often take turns.
        self.save_offers, self.export_offers = Offers("save"), Offers("export")
        self._model_files: dict[str, ModelFiles] = {}

    def model_files(self, model: str, weights: Sequence[TensorInfo]) -> ModelFiles:
        known = self._model_files
        if model not in known or not known[model].describes(weights):
            known[model] = ModelFiles(self.state.engines[model].module, weights)
        return known[model]
