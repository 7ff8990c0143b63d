"""One Checkpointer in a driver, for the groups of actors that it has started itself."""

import asyncio
import json
import threading
import time
from collections import deque
from pathlib import Path
from unittest.mock import patch

import pytest
import ray
import torch
from helpers import Box, assert_same, command, consolidate, flip_byte, steps_of
from own_actors import each, start
from safetensors.torch import load_file
from torch import nn
from training import Setup, Training, train_and_save

import orchestrator
from orchestrator import Checkpointer, CheckpointError, CheckpointWarning
from orchestrator.actors.supervision import live_runs
from orchestrator.save.copying import Copier

pytestmark = [
    pytest.mark.filterwarnings("error::orchestrator.CheckpointWarning"),
    pytest.mark.filterwarnings("ignore:.*number of ranks has changed"),
]

POLICY, CRITIC = Setup("fsdp2", dropout=0.1), Setup("ddp", optimizer="sgd", dropout=0.1)


def build(actor, name, setup, seed):
    training = vars(actor)[name] = Training(setup, seed)
    if training.is_deepspeed:
        orchestrator.attach(name, training.model)
    else:
        state = {"scheduler": training.scheduler}
        orchestrator.attach(name, training.model, training.optimizer, state=state)


def call(actor, name, method, *arguments):
    return getattr(vars(actor)[name], method)(*arguments)


class Job:
    def __init__(self, seed=1, **groups):
        """Each group is a pair of its actors and their setup."""
        self.groups = {name: actors for name, (actors, _) in groups.items()}
        self.workers = [actor for actors in self.groups.values() for actor in actors]
        for offset, (name, (actors, setup)) in enumerate(groups.items()):
            each(actors, build, name, setup, 10 * seed + offset)

    def steps(self, first, last):
        return {n: each(g, call, n, "steps", first, last) for n, g in self.groups.items()}

    def state(self):
        states = {n: each(g, call, n, "full_state")[0] for n, g in self.groups.items()}
        return {name: vars(state) for name, state in states.items()}


def two_groups(own_actors, seed=1):
    policy, critic = own_actors.groups(2, 2)
    return Job(seed, policy=(policy, POLICY), critic=(critic, CRITIC))


def test_groups_and_their_driver_resume_as_an_unbroken_run_goes_on(own_actors, run):
    job, commits, buffer = two_groups(own_actors), [], deque([1], maxlen=3)
    options = {"save_every": 2, "keep_last": 1, "on_commit": commits.append}
    with Checkpointer(run, workers=job.workers, state={"buffer": buffer}, **options) as checkpoints:
        assert checkpoints.restore() == 0
        for step in range(1, 5):
            job.steps(step, step)
            buffer.append(torch.rand(()).item())
            checkpoints.maybe_save(step, {"reward": step})
        checkpoints.wait()
        (status,) = (each for each in live_runs()[0] if each["run"] == str(run))
        assert status["workers"] == {"policy": [1, 2], "critic": [3, 4]}
        assert status["last_commit"]["step"] == 4
    saved, unbroken, drawn = job.state(), job.steps(5, 6), torch.rand(())
    assert [(c.step, c.metrics) for c in commits] == [(2, {"reward": 2}), (4, {"reward": 4})]
    assert steps_of(run) == [4]

    assert command("verify", run).exit_code == 0
    assert "critic: ranks 3, 4" in command("inspect", run, "--timeline").stdout
    assert [*json.loads(command("inspect", run, "--json").stdout)["models"]] == ["policy", "critic"]
    assert_same(dict(orchestrator.read(run, "critic")), saved["critic"]["weights"])
    assert orchestrator.read(run, "policy").state("buffer") == buffer

    job, again = two_groups(own_actors, seed=2), deque(maxlen=3)
    with Checkpointer(run, workers=job.workers[::-1], state={"buffer": again}) as checkpoints:
        assert checkpoints.restore() == 4
    assert (again, torch.rand(())) == (buffer, drawn)
    assert job.steps(5, 6) == unbroken  # with each rank's dropout


def test_each_group_resumes_at_any_size_under_any_engine_together_or_apart(own_actors, run):
    job = two_groups(own_actors)
    job.steps(1, 2)
    with Checkpointer(run, workers=job.workers) as checkpoints:
        checkpoints.save(2)
    saved = job.state()

    (shared,) = own_actors.groups(3)
    setups = Setup("fsdp1"), Setup("fsdp2", optimizer="sgd")
    job = Job(2, policy=(shared, setups[0]), critic=(shared, setups[1]))
    with Checkpointer(run, workers=job.workers) as checkpoints:
        with pytest.warns(CheckpointWarning, match="number of ranks has changed"):
            assert checkpoints.restore() == 2
        assert_same(job.state(), saved)
        job.steps(3, 3)
        checkpoints.save(3)
    saved = job.state()

    (policy,), critic = own_actors.groups(1, 3)
    job = Job(3, policy=([policy], Setup("plain")), critic=(critic, CRITIC))
    with Checkpointer(run, workers=job.workers) as checkpoints:
        assert checkpoints.restore() == 3
    assert_same(job.state(), saved)


def set_first_value(actor, value):
    actor.policy.module.six.data.to_local()[0, 0] = value


def test_a_driver_publishes_one_group_beside_its_saves(own_actors, run, tmp_path):
    job, dst = two_groups(own_actors), tmp_path / "published"
    versions = orchestrator.follow(dst, timeout=0)
    with Checkpointer(run, workers=job.workers) as checkpoints:
        job.steps(1, 1)
        checkpoints.save(1)
        for step in (1, 2):
            each(job.groups["policy"][1:], set_first_value, step)
            path = checkpoints.publish(step, dst, "policy").wait()
            assert_same(dict(weights := next(versions)), job.state()["policy"]["weights"])
        assert weights.changed == {"six"} and weights.path == path and path.endswith("_patch")
        each(job.groups["policy"][1:], set_first_value, torch.nan)
        with pytest.raises(CheckpointError, match="rank 1 of 'policy'.*'six' is not finite"):
            checkpoints.publish(3, dst, "policy").wait()
        each(job.groups["policy"][1:], set_first_value, 4)
        checkpoints.publish(4, dst, "policy")
        checkpoints.save(4)
    assert_same(dict(next(versions)), job.state()["policy"]["weights"])
    assert steps_of(dst) == [1, 2, 4] and steps_of(run) == [1, 4]


def test_damage_to_one_group_moves_all_back(own_actors, run):
    job, position = two_groups(own_actors), {"step": 1}
    with Checkpointer(run, workers=job.workers, state={"position": position}) as checkpoints:
        job.steps(1, 1)
        first = job.state()
        checkpoints.save(1)
        job.steps(2, 2)
        position["step"] = 2
        newest = Path(checkpoints.save(2).wait())
        flip_byte(newest / "rank-00004-model.safetensors", 4200)
        with pytest.warns(CheckpointWarning, match="passed over a damaged.*of 'critic'"):
            assert checkpoints.restore() == 1
    assert position == {"step": 1}
    assert_same(job.state(), first)


def add_layer(actor, name):
    vars(actor)[name].module.register_buffer("added", torch.zeros(1))


def test_a_checkpoint_that_does_not_fit_one_group_loads_nothing(own_actors, run):
    job = two_groups(own_actors)
    each(job.groups["critic"], add_layer, "critic")
    with Checkpointer(run, workers=job.workers) as checkpoints:
        job.steps(1, 1)
        checkpoints.save(1)
    saved, job = job.state(), two_groups(own_actors, seed=2)
    fresh = job.state()["critic"]["weights"]
    with Checkpointer(run, workers=job.workers) as checkpoints:
        with pytest.raises(CheckpointError, match="unexpected in the checkpoint: 'critic/added'"):
            checkpoints.restore()
        with pytest.raises(CheckpointError, match="restore.. has failed"):
            checkpoints.save(2)
        assert checkpoints.restore(skip="critic") == 1
    assert_same(job.state()["policy"], saved["policy"])
    assert_same(job.state()["critic"]["weights"], fresh)


def train_alone(actor, setup, run):
    return vars(train_and_save(setup, run)[0])


def test_each_group_can_start_from_a_source_of_its_own(own_actors, tmp_path, run):
    (alone,) = own_actors.groups(1)
    tuned = each(alone, train_alone, Setup("plain"), tmp_path / "tuned")[0]
    torch.save(scorer := CRITIC.plain_model(7).state_dict(), tmp_path / "scorer.pt")
    sources = {"policy": tmp_path / "tuned", "critic": tmp_path / "scorer.pt"}
    job = two_groups(own_actors)
    with Checkpointer(run, workers=job.workers) as checkpoints:
        with pytest.raises(
            CheckpointError, match="attached, and not .*'actor'.*Those are: 'critic', 'policy'"
        ):
            checkpoints.restore({"actor": tmp_path})
        assert checkpoints.restore(sources, weights_only=True) == 0
        assert_same(job.state()["policy"]["weights"], tuned["weights"])
        assert_same(job.state()["critic"]["weights"], dict(scorer))
        job.steps(1, 1)
        checkpoints.save(1)
        with pytest.warns(CheckpointWarning, match="has saves of its own"):
            assert checkpoints.restore(sources, weights_only=True) == 1


def test_a_group_can_start_from_that_group_of_another_job(own_actors, tmp_path, run):
    job = two_groups(own_actors)
    job.steps(1, 2)
    with Checkpointer(tmp_path / "other", workers=job.workers) as checkpoints:
        checkpoints.save(2)
    saved, job = job.state(), two_groups(own_actors, seed=2)
    fresh = job.state()["critic"]["weights"]
    with Checkpointer(run, workers=job.workers) as checkpoints:
        with pytest.warns(CheckpointWarning, match="also holds 'critic'"):
            assert checkpoints.restore({"policy": tmp_path / "other"}) == 2
    assert_same(job.state()["policy"], saved["policy"])
    assert_same(job.state()["critic"]["weights"], fresh)


def save_pretrained(actor, setup, weights, folder):
    (model := setup.plain_model(0)).load_state_dict(weights)
    model.eval().save_pretrained(folder)


@pytest.mark.parametrize(
    ("engine", "peft"), [("fsdp2", None), ("fsdp1", "p-tuning"), ("zero3", "prompt")]
)
def test_an_export_is_what_save_pretrained_writes(own_actors, tmp_path, run, engine, peft):
    critic, policy = own_actors.groups(1, 2)
    setup = Setup(engine, model="gpt2", peft=peft)
    job = Job(critic=(critic, Setup("plain")), policy=(policy, setup))
    job.steps(1, 2)
    with Checkpointer(run, workers=job.workers) as checkpoints:
        with pytest.raises(CheckpointError, match="say which model.*'critic', 'policy'"):
            checkpoints.export(tmp_path / "out")
        checkpoints.export(tmp_path / "out", model="policy").wait()
        checkpoints.save(2)
        unbroken = job.steps(3, 4)  # an export must not upset the engine either
        checkpoints.restore()
        assert job.steps(3, 4) == unbroken
        checkpoints.restore()
    consolidate(run, tmp_path / "later", "--select", "policy")
    each(policy[:1], save_pretrained, setup, job.state()["policy"]["weights"], tmp_path / "oracle")
    file, config = ("adapter_model", "adapter_config") if peft else ("model", "config")
    for folder in (tmp_path / "out", tmp_path / "later"):
        assert (folder / f"{config}.json").is_file()
        assert_same(*(load_file(f / f"{file}.safetensors") for f in (folder, tmp_path / "oracle")))


class WithOwnFolder(nn.Linear):
    def save_pretrained(self, folder):
        Path(folder, "numbers.json").write_text(json.dumps(self.weight.tolist()))


class Tokenizer:
    words = "first"

    def save_pretrained(self, folder):
        Path(folder, "words.txt").write_text(self.words)


def attach_own_folder(actor):
    torch.manual_seed(0)
    orchestrator.attach("policy", model := WithOwnFolder(2, 2))
    return model.weight.tolist()


def test_a_model_writes_its_own_folder_in_its_worker(own_actors, tmp_path, run):
    (policy,), tokenizer = own_actors.groups(2), Tokenizer()
    weights, _ = each(policy, attach_own_folder)
    with Checkpointer(run, workers=policy, tokenizer=tokenizer) as checkpoints:
        checkpoints.save(1).wait()
        tokenizer.words = "second"
        checkpoints.export(tmp_path / "out")
    assert json.loads((tmp_path / "out/numbers.json").read_text()) == weights
    assert (tmp_path / "out/words.txt").read_text() == "second"


@pytest.mark.parametrize("tier", ["memory", "local"])
def test_a_dead_actor_is_named_and_new_ones_go_on_from_the_snapshot(own_actors, run, tier):
    options = {"snapshot_path": run.parent / "disk"} if tier == "local" else {}
    job = two_groups(own_actors)
    with pytest.raises(CheckpointError, match=r"rank 1 of 'critic' \(on .*\) died"):
        with Checkpointer(run, workers=job.workers, **options) as checkpoints:
            job.steps(1, 1)
            checkpoints.save(1)
            job.steps(2, 2)
            checkpoints.snapshot(2).wait()
            checkpoints.wait()
            unbroken = job.steps(3, 4)
            own_actors.kill(job.workers[3])
            checkpoints.save(4).wait()
    job = two_groups(own_actors, seed=2)
    with Checkpointer(run, workers=job.workers, **options) as checkpoints:
        assert (checkpoints.restore(), checkpoints.restored.tier) == (2, tier)
        assert job.steps(3, 4) == unbroken
        checkpoints.save(4)
    assert steps_of(run) == [1, 4]


def test_workers_that_outlive_a_failure_do_not_start_from_step_0(own_actors, run):
    job = two_groups(own_actors)
    with pytest.raises(KeyError), Checkpointer(run, workers=job.workers):
        job.steps(1, 1)
        raise KeyError
    torch.save(POLICY.plain_model(0).state_dict(), run.parent / "weights.pt")
    Job(critic=(job.groups["critic"], CRITIC))
    with Checkpointer(run, workers=job.workers) as checkpoints:
        with pytest.raises(CheckpointError, match="but 'policy' was trained"):
            checkpoints.restore()
        with pytest.raises(CheckpointError, match="but 'policy' was trained"):
            checkpoints.restore({"policy": run.parent / "weights.pt"})


def attach_box(actor, name="policy"):
    actor.box = Box(0)
    orchestrator.attach(name, state={"box": actor.box})


def set_box(actor, value):
    actor.box.value = value


def fail_next_copy(actor):
    def copy(*_):
        patched.stop()
        time.sleep(0.3)  # so that the other rank is done first
        raise MemoryError

    (patched := patch.object(Copier, "copy", copy)).start()


def test_a_save_that_fails_in_one_worker_raises_once_and_the_next_works(own_actors, run):
    (policy,) = own_actors.groups(2)
    each(policy, attach_box)
    with Checkpointer(run, workers=policy, snapshot_path=run.parent / "disk") as checkpoints:
        each(policy[1:], set_box, print)
        with pytest.raises(CheckpointError, match=r"rank 1 of 'policy'.*state\['policy.box'\]"):
            checkpoints.save(1)
        each(policy, set_box, 2)
        each(policy[1:], fail_next_copy)
        with pytest.raises(CheckpointError, match=r"'snapshot' on rank 1 of 'policy'.*MemoryError"):
            checkpoints.save(2)
        checkpoints.save(3).wait()
        each(policy, attach_box, "late")
        with pytest.raises(CheckpointError, match="has attached 'late' since"):
            checkpoints.save(4)
    assert steps_of(run) == [3]


def test_snapshots_outlast_a_death_that_the_block_has_caught(own_actors, run):
    for step in (0, 1):
        (policy,) = own_actors.groups(1)
        each(policy, attach_box)
        with Checkpointer(run, workers=policy) as checkpoints:
            assert checkpoints.restore() == step
            if not step:
                checkpoints.snapshot(1).wait()
                own_actors.kill(policy[0])
    assert steps_of(run) == [1]  # the failure may have cost the last save


def accumulate(actor, name):
    vars(actor)[name].optimizer.zero_grad()
    vars(actor)[name].loss(2).backward()


def gradient(actor, name):
    return vars(actor)[name].module.six.grad


def test_gradients_are_saved_beside_another_model_that_steps(own_actors, run):
    def shared(seed):
        (actors,) = own_actors.groups(1)
        return Job(seed, policy=(actors, Setup("plain")), critic=(actors, Setup("plain")))

    job = shared(1)
    with Checkpointer(run, workers=job.workers, save_every=2) as checkpoints:
        job.steps(1, 1)
        checkpoints.maybe_save(1)
        each(job.workers[:1], accumulate, "policy")
        each(job.workers[:1], call, "critic", "step", 2)
        checkpoints.maybe_save(2)
    pending, job = each(job.workers, gradient, "policy"), shared(2)
    with Checkpointer(run, workers=job.workers) as checkpoints:
        checkpoints.restore()
    assert_same(each(job.workers, gradient, "policy"), pending)


@pytest.mark.parametrize(
    "options",
    [{"overlap": True}, {"memory_budget": 1}, {"save_frozen": False, "shared_storage": False}],
    ids=lambda options: next(iter(options)),
)
def test_the_other_ways_to_save_work_too(own_actors, run, options):
    job = two_groups(own_actors)
    with Checkpointer(run, workers=job.workers, **options) as checkpoints:
        job.steps(1, 1)
        checkpoints.save(1)
        unbroken = job.steps(2, 3)
        assert checkpoints.restore() == 1
        assert job.steps(2, 3) == unbroken


def test_what_cannot_work_is_refused_on_opening(own_actors, run):
    (policy,) = own_actors.groups(2)
    each(policy[:1], attach_box)
    for options, words in [
        ({"workers": []}, "takes one list of Ray actors"),
        ({"workers": [policy]}, "takes one list of Ray actors"),
        ({"workers": policy}, r"workers\[1\].*has attached nothing"),
        ({"workers": policy[:1]}, "lacks rank 1 of the process group of 'policy'"),
        ({"workers": policy[:1], "state": {"policy": {}}}, "driver has a 'policy' of its own"),
    ]:
        with pytest.raises(CheckpointError, match=words):
            Checkpointer(run, **options)
    with pytest.raises(CheckpointError, match="is for Ray actors"):
        orchestrator.attach("policy")
    assert not run.exists()


class Halves:
    """A step sets two numbers, with a pause in between."""

    def attach(self, lock=None):
        self.halves, self.lock = {"first": 0, "second": 0}, lock and lock()
        orchestrator.attach("policy", state={"halves": self.halves}, lock=self.lock)

    def step(self, value):
        with self.lock or threading.Lock():
            self.halves["first"] = value
            time.sleep(0.3)
            self.halves["second"] = value

    def go_on_alone(self):
        def train():
            for value in range(2, 10):
                self.step(value)
                time.sleep(0.05)

        threading.Thread(target=train, daemon=True).start()


class AsyncHalves(Halves):
    async def step(self, value):
        async with self.lock:
            self.halves["first"] = value
            await asyncio.sleep(0.3)
            self.halves["second"] = value

    async def go_on_alone(self):
        async def train():
            for value in range(2, 10):
                await self.step(value)

        self.task = asyncio.create_task(train())


@ray.remote(num_cpus=0)
def later(value):
    time.sleep(0.5)
    return value


@pytest.mark.parametrize(
    ("kind", "options", "lock"),
    [
        (Halves, {"max_concurrency": 4}, lambda: threading.Lock()),
        (Halves, {"concurrency_groups": {"side": 1}}, lambda: threading.Lock()),
        (AsyncHalves, {}, asyncio.Lock),
        (Halves, {"allow_out_of_order_execution": True}, None),
    ],
    ids=["threaded", "groups", "async", "unordered"],
)
def test_a_save_never_sees_half_of_a_step(own_actors, run, kind, options, lock):
    def saved(step):
        return orchestrator.read(checkpoints.save(step).wait()).state("policy.halves")

    actor = start(ray.remote(num_cpus=0, **options)(kind))
    if lock:
        actor.attach.remote()
        with pytest.raises(CheckpointError, match="async or threaded.*lock=lock"):
            Checkpointer(run, workers=[actor])
    actor.attach.remote(lock)
    with Checkpointer(run, workers=[actor]) as checkpoints:
        actor.step.remote(later.remote(1))
        assert saved(1) == {"first": 1, "second": 1}
        if lock:
            actor.go_on_alone.remote()
            time.sleep(0.1)
            assert (halves := saved(2))["first"] == halves["second"] > 1
    ray.kill(actor)


def sleep_or_reduce(actor):
    time.sleep(600) if torch.distributed.get_rank() else torch.distributed.barrier()


def test_past_step_timeout_the_workers_exit_and_new_ones_go_on(own_actors, run, caplog):
    (actors,) = own_actors.groups(2)
    job, options = Job(policy=(actors, CRITIC)), {"step_timeout": 3}
    with (
        pytest.raises(ray.exceptions.RayError),
        Checkpointer(run, workers=actors, **options) as checkpoints,
    ):
        job.steps(1, 1)
        checkpoints.snapshot(1).wait()
        state = job.state()
        each(actors, sleep_or_reduce)
    assert "rank 1 of 'policy'" in caplog.text and "in sleep_or_reduce" in caplog.text
    for actor in actors:
        own_actors.kill(actor)
    job = Job(2, policy=(*own_actors.groups(2), CRITIC))
    with Checkpointer(run, workers=job.workers, **options) as checkpoints:
        assert checkpoints.restore() == 1
    assert_same(job.state(), state)
