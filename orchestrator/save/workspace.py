"""What a rank reuses from one save to the next."""

from typing import Any

from orchestrator.libraries.model_files import ModelFiles, Outline
from orchestrator.libraries.tokenizers import TokenizerFiles
from orchestrator.save.assignment import EXPORT, SAVE, SNAPSHOT, Offers
from orchestrator.save.buffer import BufferPool
from orchestrator.save.overlap import StepGuard
from orchestrator.state.frozen import FrozenWeights
from orchestrator.state.module import ModuleState
from orchestrator.state.training_state import TrainingState


class Workspace:
    def __init__(
        self,
        state: TrainingState,
        tokenizer: Any,
        budget: int | None,
        ranks: int,
        saves_frozen: bool,
    ) -> None:
        self.state = state
        self.ranks = ranks
        self.frozen = None if saves_frozen else FrozenWeights(state)
        self.tokenizer = TokenizerFiles(tokenizer)
        self.buffers = BufferPool(budget)
        self.step_guard = StepGuard()
        # Exports offer other tensors than saves do, and a snapshot may overtake a save.
        self.offers = {purpose: Offers(purpose) for purpose in (SAVE, SNAPSHOT, EXPORT)}
        self._model_files: dict[str, ModelFiles] = {}

    def model_files(self, model: ModuleState, outline: Outline) -> ModelFiles:
        known = self._model_files
        if model.name not in known or not known[model.name].describes(model.engine.module, outline):
            known[model.name] = ModelFiles(model.engine.module, outline)
        return known[model.name]
