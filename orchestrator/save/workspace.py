"""What a rank reuses from one save to the next."""

from orchestrator.libraries.model_files import ModelFiles, Outline
from orchestrator.save.assignment import Offers
from orchestrator.save.buffer import SnapshotBuffer
from orchestrator.save.overlap import StepGuard
from orchestrator.state.module import ModuleState
from orchestrator.state.training_state import TrainingState


class Workspace:
    def __init__(
        self,
        state: TrainingState,
        tokenizer_files: dict[str, bytes],
        budget: int | None,
        ranks: int,
    ) -> None:
        self.state = state
        self.ranks = ranks
        self.tokenizer_files = tokenizer_files
        self.buffer = SnapshotBuffer(budget)
        self.step_guard = StepGuard(state.torch_optimizers)
        # Saves and exports offer different tensors, and often take turns.
        self.save_offers, self.export_offers = Offers("save"), Offers("export")
        self._model_files: dict[str, ModelFiles] = {}

    def model_files(self, model: ModuleState, outline: Outline) -> ModelFiles:
        known = self._model_files
        if model.name not in known or not known[model.name].describes(outline):
            known[model.name] = ModelFiles(model.engine.module, outline)
        return known[model.name]
