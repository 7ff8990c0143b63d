"""Kill a driver and its workers at random, and compare the job with an unbroken one.

    python killed_job.py FOLDER KILLS SEED

Each process is forked from this one, so that a kill does not cost their imports.
"""

import gc
import json
import multiprocessing
import os
import random
import signal
import sys
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import forking
import ray
import torch
import torch.distributed as dist
import torch.distributed.fsdp
import xxhash
from helpers import free_port
from training import Setup, Training

import orchestrator
import orchestrator.actors.handles
import orchestrator.actors.hosting
import orchestrator.checkpointer

GROUPS = {"policy": Setup("fsdp2", dropout=0.1), "critic": Setup("ddp", dropout=0.1)}
PATIENCE = 120  # seconds, after which a job is taken to hang


@dataclass
class Episode:
    batch: int
    losses: list


def digest(*values):
    return xxhash.xxh3_64_hexdigest(repr(values).encode())


@ray.remote(num_cpus=0)
class Worker:
    def setup(self, name, port, rank):
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        self.training = own = Training(GROUPS[name], seed=1)
        orchestrator.attach(name, own.model, own.optimizer, state={"scheduler": own.scheduler})
        return os.getpid()

    def step(self, batch):
        return self.training.step(batch)

    def digest(self):
        own = self.training
        moments = (each for slots in own.optimizer.state.values() for each in slots.values())
        tensors = (*own.model.parameters(), *moments, torch.get_rng_state())
        values = [getattr(each, "_local_tensor", each).tolist() for each in tensors]
        return digest(values, own.scheduler.state_dict())


def drive(folder, last_step, note):
    places = [(name, rank) for name in GROUPS for rank in range(2)]
    ports, workers = {name: free_port() for name in GROUPS}, [Worker.remote() for _ in places]
    pairs = zip(workers, places, strict=True)
    pids = ray.get([worker.setup.remote(name, ports[name], rank) for worker, (name, rank) in pairs])
    note("workers", pids)
    batches, replay = random.Random(0), deque(maxlen=3)

    def state():
        return digest(ray.get([w.digest.remote() for w in workers]), batches.getstate(), replay)

    def note_snapshot(step, handle):
        with suppress(orchestrator.CheckpointError):
            if handle and handle.done() and handle.wait():
                note("held", step)

    options = {"save_every": 3, "snapshot_every": 1, "keep_last": 1}
    with orchestrator.Checkpointer(
        folder / "run",
        workers=workers,
        state={"batches": batches, "replay": replay},
        on_commit=lambda commit: note("committed", commit.step),
        **options if folder.name == "killed" else {},
    ) as checkpoints:
        step = checkpoints.restore()
        note("restored", [step, checkpoints.restored and checkpoints.restored.tier])
        note("state", [step, state()])
        last = step, None
        while step < last_step():
            step, batch = step + 1, batches.randrange(1000)
            replay.append(Episode(batch, ray.get([w.step.remote(batch) for w in workers])))
            note("state", [step, state()])
            note_snapshot(*last)
            last = (step, handle) if (handle := checkpoints.maybe_save(step)) else last


def driver(folder, connection, last_step):
    def note(kind, value):
        with open(folder / "log", "a") as log:
            log.write(json.dumps([kind, value]) + "\n")

    folder.mkdir(exist_ok=True)
    ray.init(**connection, log_to_driver=False, logging_level="error")
    note("driver", os.getpid())
    while True:
        try:
            drive(folder, last_step, note)
            note("done", None)
            return ray.shutdown()
        except (ray.exceptions.RayError, orchestrator.CheckpointError) as error:
            note("failed", str(error)[:300])
        gc.collect()  # which ends the old workers


def head(addresses):
    os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
    context = ray.init("local", include_dashboard=False, logging_level="error")
    addresses.send(context.address_info["gcs_address"])
    with suppress(EOFError):
        addresses.recv()
    ray.shutdown()


def notes_in(folder):
    text = (folder / "log").read_text() if (folder / "log").exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def wait_for(folder, kind, after):
    deadline = time.monotonic() + PATIENCE
    while not (found := [value for name, value in notes_in(folder)[after:] if name == kind]):
        assert time.monotonic() < deadline, f"no {kind} after {notes_in(folder)[-5:]}"
        time.sleep(0.05)
    return found[-1]


def check(notes, unbroken):
    """No state may be a mix of steps, and no restore may go behind what was safe."""
    expected = dict(value for kind, value in unbroken if kind == "state")
    committed = held = 0
    for kind, value in notes:
        match kind:
            case "driver":
                held = 0  # its agents have ended with it
            case "committed":
                committed = max(committed, value)
            case "held":
                held = max(held, value)
            case "restored":
                assert value[0] >= max(committed, held), f"{value} after {committed} and {held}"
            case "state":
                assert value[1] == expected[value[0]], f"step {value[0]} is not the unbroken run's"
    return max(expected)


def main(folder, kills, seed):
    rng, fork = random.Random(seed), multiprocessing.get_context("fork")
    Training(Setup("plain"), seed=0).step(1)  # for the imports of a first step
    gc.freeze()
    connection = {"runtime_env": {"py_executable": forking.start_server(f"{folder}/fork")}}
    ours, theirs = fork.Pipe()
    fork.Process(target=head, args=[theirs]).start()
    connection["address"], last_step = ours.recv(), fork.RawValue("q", 1 << 60)

    def start(name):
        arguments = folder / name, connection, lambda: last_step.value
        (process := fork.Process(target=driver, args=arguments, daemon=True)).start()
        return process

    killed, victims, seen = folder / "killed", Counter(), 0
    job = start("killed")
    try:
        for _ in range(kills):
            pids = wait_for(killed, "workers", seen)
            # Most strike training and its saves, and some the opening and the restore.
            wait_for(killed, rng.choice(["workers", "restored", "held", "held", "held"]), seen)
            time.sleep(rng.uniform(0, 1.5))
            seen, victim = len(notes_in(killed)), rng.choice([*pids, job.pid, job.pid])
            os.kill(victim, signal.SIGKILL)
            victims["driver" if victim == job.pid else [*GROUPS][pids.index(victim) // 2]] += 1
            if victim == job.pid:
                job.join()
                job = start("killed")
        last_step.value = wait_for(killed, "restored", seen)[0] + 100
        wait_for(killed, "done", seen)
        job = start("unbroken")
        job.join()
    finally:
        job.kill()
        ours.send(None)
    notes = notes_in(killed)
    steps = check(notes, notes_in(folder / "unbroken"))
    assert max(value[0] for kind, value in notes if kind == "state") == steps
    tiers = Counter(value[1] or "nothing" for kind, value in notes if kind == "restored")
    failures = sum(kind == "failed" for kind, _ in notes)
    print(json.dumps({"steps": steps, "killed": victims, "from": tiers, "failures": failures}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
