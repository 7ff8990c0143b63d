"""The files beside a model's weights: its configs, adapters, export recipe and tokenizer."""

import copy
import io
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any

from torch import Tensor

from orchestrator.errors import CheckpointError, describe
from orchestrator.libraries import files_written_by, own_folder
from orchestrator.libraries.hf_names import GENERATION_CONFIG
from orchestrator.libraries.meta_copy import make_base_copy, make_meta_copy
from orchestrator.libraries.owners import (
    Library,
    base_of,
    has_adapters,
    is_peft_model,
    library_of,
    tuner_layers,
    writes_own_folder,
)
from orchestrator.libraries.recipe import NARROW, RECIPE, Recipe
from orchestrator.libraries.wrappers import is_a
from orchestrator.tensors.derived import Named
from orchestrator.tensors.devices import dtype_name
from orchestrator.tensors.info import TensorInfo
from orchestrator.tensors.pieces import Readable

if TYPE_CHECKING:
    from orchestrator.libraries.peft import Adapters

_INJECTED = "only the adapters of a PeftModel, or of transformers' add_adapter, can be merged"


@dataclass(frozen=True)
class OtherStages:
    """What the ranks that hold other layers of a PEFT model add to its files."""

    tensors: Mapping[tuple[str, str], Tensor] = field(default_factory=dict)  # by file and name
    merge_recipes: Sequence[Recipe] = ()


@dataclass(frozen=True)
class Outline:
    """A model's tensors, without their values."""

    members: Sequence[TensorInfo]  # its parameters and buffers, under their own names
    saved: Sequence[TensorInfo]  # the tensors of its state dict
    saved_as: Sequence[TensorInfo | None]  # each member among those, if it is there
    hidden: Sequence[str]  # saved because they are trained, although the state dict lacks them

    @cached_property
    def stored_as(self) -> dict[str, str]:
        """Map the members' names to those in a checkpoint."""
        pairs = zip(self.members, self.saved_as, strict=True)
        return {member.name: saved.name for member, saved in pairs if saved}


def import_libraries_of(module: Any) -> None:
    """Import what `ModelFiles` will need, so that the first save does not stall for it."""
    library_of(base_of(module))
    if has_adapters(module):
        import_module("orchestrator.libraries.peft")


class ModelFiles:
    """A model's files, valid while `describes` is true. Plain modules have none."""

    def __init__(self, module: Any, outline: Outline) -> None:
        self._module, self._outline = module, outline
        self._signature = copy.deepcopy(self._sign()), outline
        self._library = library_of(base_of(module))
        self._from_dry_run: tuple[Recipe, dict[str, bytes]] | None = None
        self.adapters: Adapters | None = None
        is_injected = any(tuner_layers(module.named_modules()))
        self._without_merge = Recipe(unmergeable=_INJECTED) if is_injected else Recipe()
        if self._library:
            self._base = make_base_copy(module, outline.members)
        if has_adapters(module):
            from orchestrator.libraries import peft

            self.adapters = peft.Adapters(make_meta_copy(module, outline.members), outline.members)

    def describes(self, module: Any, outline: Outline) -> bool:
        return module is self._module and bool(self._signature == (self._sign(), outline))

    def check_mergeable(self) -> None:
        (self.adapters.merge_recipe if self.adapters else self._without_merge).check_mergeable()

    def check_has_recipe(self) -> None:
        """Refuse a model whose folder only its own code can make."""
        self.dry_run()
        recipe, _ = self._from_dry_run or (Recipe(), {})
        if writes_own_folder(self._module) and not recipe.files:
            raise CheckpointError(
                f"{type(self._module).__name__} has a save_pretrained of its own, which needs the "
                "gathered model. Use export(), or give the Checkpointer the model inside it."
            )

    def dry_run(self) -> None:
        """Learn what a model's own `save_pretrained` writes. Call it on the training thread."""
        if writes_own_folder(self._module) and not self.adapters and not self._from_dry_run:
            outline = self._outline
            self._from_dry_run = own_folder.dry_run(
                self._module, outline.members, outline.stored_as
            )

    def freeze_configs(self) -> Any:
        return self._library.freeze(base_of(self._module)) if self._library else None

    def render(
        self,
        configs: Any,
        gathered: Mapping[str, Tensor],
        prompts: Mapping[str, dict[str, Tensor]],
        others: OtherStages,
    ) -> Iterator[tuple[str, bytes]]:
        """Yield each file's name and bytes, without reading the live model."""
        recipe, files = self._from_dry_run or (Recipe(), {})
        if self._library and not recipe.files:
            recipe = replace(self._recipe, notes=self._recipe.notes + recipe.notes)
            files = dict(self._library.small_files(self._base, configs))
        recipe = replace(recipe, ignored=[*recipe.ignored, *self._outline.hidden])
        if self.adapters:
            shared = () if is_peft_model(self._module) else [GENERATION_CONFIG]
            recipe = replace(recipe, base_files=[name for name in files if name not in shared])
            recipe = recipe.with_merge([self.adapters.merge_recipe, *others.merge_recipes])
            files = files | dict(self.adapters.files(gathered, prompts, others.tensors))
        else:
            recipe = recipe.with_merge([self._without_merge])
        yield from files.items()
        if recipe != Recipe() or self.adapters:
            yield RECIPE, recipe.encode()

    @cached_property
    def _recipe(self) -> Recipe:
        assert self._library
        tensors = {
            name: Named(name, info.live_dtype, info.shape)
            for info in self._outline.saved
            for name in info.names
        }
        try:
            return recipe_of(self._library, self._base, None if self.adapters else tensors)
        except Exception as error:  # the weights are no less worth saving
            return Recipe(
                notes=[f"the model's library failed to name its tensors ({describe(error)})"]
            )

    def _sign(self) -> list[Any]:
        module, base = self._module, base_of(self._module)
        signs = [getattr(vars(base).get("config"), "tie_word_embeddings", None)]
        if own_folder.can_dry_run(module):
            signs.append(own_folder.settings_of(module))
        if has_adapters(module):
            layers = [layer for _, layer in tuner_layers(module.named_modules())]
            signs.append({name: vars(config) for name, config in module.peft_config.items()})
            signs.append(
                [(e.active_adapters, e.merged_adapters, vars(e).get("scaling")) for e in layers]
            )
        return signs


def recipe_of(library: Library, model: Any, tensors: Mapping[str, Readable] | None) -> Recipe:
    """Ask the library for the recipe of `tensors`, or else of the model's own state dict."""
    if tensors is None:
        own = model.state_dict().items()
        tensors = {name: Named(name, dtype_name(t.dtype), (*t.shape,)) for name, t in own}
    uncast = {dtype: library.uncast(model, list(tensors), dtype) for dtype in NARROW}
    return replace(library.describe(model, tensors), uncast=uncast)


class TokenizerFiles:
    """A tokenizer's files. Writing them is slow, so `refresh` does that only after a change."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._signature: bytes | None = None
        self.files: dict[str, bytes] = {}
        self.refresh()

    def refresh(self) -> None:
        if (tokenizer := self._tokenizer) is None:
            return
        if not self._signature or self._signature != _signature_of(tokenizer):
            self.files = files_written_by(tokenizer.save_pretrained)
            self._signature = _signature_of(tokenizer)  # afterwards, since writing may change it


class _Signer(pickle.Pickler):
    """Pickles a tokenizer to see whether it has changed. The output is never loaded."""

    def persistent_id(self, value: Any) -> Any:
        if not is_a(value, "tokenizers", "Tokenizer"):
            return None
        # All but the vocabulary, which is large, and which only grows by added tokens.
        steps = (value.normalizer, value.pre_tokenizer, value.post_processor, value.decoder)
        added = sorted(value.get_added_tokens_decoder().items())
        return [
            id(value),
            value.get_vocab_size(False),
            value.padding,
            value.truncation,
            steps,
            added,
        ]


def _signature_of(tokenizer: Any) -> bytes | None:
    try:
        _Signer(signature := io.BytesIO()).dump(tokenizer)
    except Exception:  # it is then written each time
        return None
    return signature.getvalue()
