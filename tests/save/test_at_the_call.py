"""A save holds what the user's objects hold at that call, and the same set-up can restore it."""

from collections import Counter, deque
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from helpers import Box, contents, filled, on_threads, value_of
from tokenizers import Tokenizer, models, processors
from torch import nn
from training import transformer

from orchestrator import Checkpointer, CheckpointError, list_checkpoints

pytestmark = pytest.mark.filterwarnings("error::orchestrator.CheckpointWarning")


def test_entries_may_be_replaced_added_and_removed_after_opening(run):
    state, given = {}, {"policy": filled(1)}
    with Checkpointer(run, given, state=state) as checkpoints:
        state.update(progress={"epoch": 1}, gone=Box(1))
        checkpoints.save(1)
        state.update(progress={"epoch": 5}, ema=filled(3))
        given["policy"] = filled(2)
        del state["gone"]
        checkpoints.save(2)
        state.update(progress={}, ema=filled(0))
        given["policy"] = filled(0)
        assert checkpoints.restore() == 2
    assert state["progress"] == {"epoch": 5}
    assert [value_of(m.parameters()) for m in (given["policy"], state["ema"])] == [2, 3]


def test_an_optimizer_may_be_built_anew(run):
    model = filled(1)
    optimizers = {"main": torch.optim.SGD(model.parameters(), 0.1)}
    with Checkpointer(run, model, optimizers) as checkpoints:
        optimizers["main"] = torch.optim.Adam(model.parameters(), 0.5)
        checkpoints.save(1)
    fresh = torch.optim.Adam(model.parameters())
    with Checkpointer(run, model, fresh) as checkpoints:
        checkpoints.restore()
    assert fresh.param_groups[0]["lr"] == 0.5


def test_a_later_entry_that_cannot_be_saved_fails_every_rank(run):
    def job(rank):
        with Checkpointer(run, filled(1), state=(state := {})) as checkpoints:
            state["epoch"] = 3 if rank else {}
            checkpoints.save(1)

    assert all("state['epoch'] is a int" in str(error) for error in on_threads(2, job))
    assert not list_checkpoints(run)


def test_values_that_the_script_holds_by_name_go_on(run):
    def job(run, last):
        losses, seen, counts, window = [], set(), Counter(), deque(maxlen=2)
        mean, bins = torch.zeros(()), np.zeros(3)
        held = {"losses": losses, "more": {"seen": seen, "counts": counts, "window": window}}
        state = {"held": held | {"mean": mean, "bins": bins}}
        with Checkpointer(run, nn.Module(), state=state) as checkpoints:
            for step in range(checkpoints.restore() + 1, last + 1):
                losses.append(step), seen.add(step), window.append(step), mean.add_(step)
                counts[step % 2] += 1
                bins[step % 3] += 1
                checkpoints.save(step)
        return repr([held, mean, bins])

    job(run, 2), job(run, 3)
    assert job(run, 5) == job(run.with_name("unbroken"), 5)


def test_a_value_that_was_replaced_does_not_overwrite_what_it_began_as(run):
    def build():
        model, defaults = filled(2), [0]
        return model, defaults, {"weights": model.state_dict(), "order": defaults}

    model, _, best = build()
    with Checkpointer(run, model, state={"best": best}) as checkpoints:
        best["weights"].update(filled(1).state_dict())
        best["order"] = [1]
        checkpoints.save(1)
    model, defaults, best = build()
    with Checkpointer(run, model, state={"best": best}) as checkpoints:
        checkpoints.restore()
    assert (value_of(model.parameters()), value_of(best["weights"].values())) == (2, 1)
    assert (defaults, best["order"]) == ([0], [1])


def test_the_tokenizer_and_the_config_are_those_of_the_call(run, tmp_path):
    words = models.WordLevel({"a": 0, "b": 1}, unk_token="a")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))
    model, template = transformer("llama"), processors.TemplateProcessing("$A b", None, [("b", 1)])
    changes = [
        lambda: tokenizer.add_tokens(["<tool>"]),
        lambda: setattr(tokenizer, "pad_token", "b"),
        lambda: setattr(tokenizer, "chat_template", "{{ messages }}"),
        lambda: setattr(tokenizer.backend_tokenizer, "post_processor", template),
        lambda: setattr(model.config, "eos_token_id", 7),
        lambda: setattr(model.generation_config, "max_length", 77),
    ]
    with Checkpointer(run, model, tokenizer=tokenizer) as checkpoints:
        for step, change in enumerate(changes):
            change()
            checkpoints.save(step, export=tmp_path / f"ours-{step}").wait()
            for each in (model, tokenizer):
                each.save_pretrained(tmp_path / f"stock-{step}")
            ours, stock = (contents(tmp_path / f"{kind}-{step}") for kind in ("ours", "stock"))
            assert all(ours[name] == stock[name] for name in stock if name.suffix != ".safetensors")
        checkpoints.save(8)
        with patch.object(type(tokenizer), "save_pretrained", side_effect=AssertionError):
            checkpoints.save(9).wait()  # nothing has changed


@pytest.mark.parametrize("when", ["opening", "later"])
def test_a_model_that_the_main_rank_lacks_is_refused(run, when):
    def job(rank):
        state = {"critic": filled(1)} if rank and when == "opening" else {}
        with Checkpointer(run, filled(1), state=state) as checkpoints:
            assert when == "later"
            state.update({"critic": filled(1)} if rank else {})
            checkpoints.save(1).wait()

    for error in on_threads(2, job):
        assert isinstance(error, CheckpointError) and "'critic', which rank 0 lacks" in str(error)
    assert not list_checkpoints(run)


def test_ranks_may_hold_different_models_optimizers_and_entries(run):
    def job(rank, value):
        def own(holder):
            return filled(value + rank) if rank == holder else nn.Module()

        given = {"policy": own(0), "critic": own(1)} | ({} if rank else {"ema": filled(value)})
        mine = {name: model for name, model in given.items() if [*model.parameters()]}
        optimizers = {name: torch.optim.Adam(m.parameters(), value) for name, m in mine.items()}
        box = Box(value)
        with Checkpointer(run, given, optimizers, state={f"box-{rank}": box}) as checkpoints:
            checkpoints.save(checkpoints.restore() + 1)
        rates = [each.param_groups[0]["lr"] for each in optimizers.values()]
        return [value_of(model.parameters()) for model in mine.values()], rates, box.value

    saved = on_threads(2, lambda rank: job(rank, 1))
    assert on_threads(2, lambda rank: job(rank, 5)) == saved == [([1, 1], [1, 1], 1), ([2], [1], 1)]
