"""Publishing distilgpt2 in bf16 at each step of AdamW, beside XOR with zstd and a full export."""

import io
import os
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import safetensors.torch
import torch
import transformers
import zstandard
from buckets import bucket
from measuring import IS_TINY, MIB, ROUNDS, Report, Stopwatch, llama, scratch

import orchestrator

MODEL, GIB = "distilbert/distilgpt2", 1 << 30


class Training:
    """On the Python language reference, with fp32 masters."""

    def __init__(self, rate):
        if IS_TINY:
            self.model, tokens = llama(), torch.randint(5000, [10_000])
        else:
            self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).train()
            encode = transformers.AutoTokenizer.from_pretrained(MODEL, model_max_length=1 << 30)
            tokens = torch.tensor(encode("".join(topics.values()))["input_ids"])
        self._batches = iter(tokens.split(256))
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=rate)

    def step(self):
        batch = next(self._batches).view(2, -1)
        self.model(batch, labels=batch).loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def bits(self):
        values = torch.cat([each.detach().flatten() for each in self.model.parameters()])
        return values.bfloat16().view(torch.int16).numpy()


@contextmanager
def on_one_core():
    """It holds for this thread, and for those that it starts."""
    cores, threads = os.sched_getaffinity(0), torch.get_num_threads()
    os.sched_setaffinity(0, [min(cores)])
    torch.set_num_threads(1)
    yield
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(threads)


def timed(watch, name, work):
    began = time.perf_counter()
    result = work()
    watch.add(name, time.perf_counter() - began)
    return result


def measure_patches(report, folder, rate):
    training, watch, dst = Training(rate), Stopwatch(), folder / f"published-{rate}"
    weights, versions = [*training.model.parameters()], orchestrator.follow(dst)
    copies, new = [each.detach().clone() for each in weights], training.bits()
    with orchestrator.Checkpointer(folder / "run", training.model) as checkpoints:
        checkpoints.publish(0, dst, dtype="bf16").wait()
        next(versions)
        for step in range(1, ROUNDS + 2):
            training.step()
            old, new = new, training.bits()
            watch.start()
            handle = checkpoints.publish(step, dst, dtype="bf16")
            watch.lap("stall")
            version = Path(timed(watch, "make", handle.wait))
            served = timed(watch, "apply", lambda: next(versions))
            assert served.step == step
            watch.add("size", sum(file.stat().st_size for file in version.iterdir()) / MIB)

            watch.start()
            for copy, weight in zip(copies, weights, strict=True):
                copy.copy_(weight.detach())
            watch.lap("copy")
            xor = timed(watch, "xor", lambda: zstandard.compress(training.bits() ^ old))  # noqa: B023
            undo = lambda: np.frombuffer(zstandard.decompress(xor), np.int16) ^ old  # noqa: B023, E731
            timed(watch, "undo", undo)
            watch.add("xor size", len(xor) / MIB)
            watch.add("changed", np.mean(old != new))
    took, gib = watch.medians(), new.nbytes / GIB
    report.figure(
        f"At a rate of {rate:g}", f"{took['changed']:9.2%} of {gib * 1024:.0f} MiB change"
    )
    report.ratio("Patch", took["size"], "XOR with zstd", took["xor size"], 0.6, unit="MiB")
    report.ratio("Stall", took["stall"], "a warm copy", took["copy"])
    for title, ours, peer in (("Making", "make", "xor"), ("Applying", "apply", "undo")):
        report.ratio(f"{title}, on one core", took[ours], "XOR with zstd", took[peer])
        report.ratio("", took[ours], "1 GiB a second", gib, 1)


def measure_bucket(report, folder, proxy, client):
    """Each time is from the call until a reader has had every tensor."""
    training, watch, dst = Training(1e-6), Stopwatch(), "s3://bucket/published"
    versions, model = orchestrator.follow(dst), training.model
    proxy.rate, proxy.delay = 100e6, 0.01
    proxy.requests()

    def consume(weights):
        deque(weights.items(), maxlen=0)

    with (
        orchestrator.Checkpointer(folder / "run", model) as checkpoints,
        ThreadPoolExecutor() as pool,
    ):
        for step in range(ROUNDS + 1):
            following = pool.submit(lambda: consume(next(versions)))
            training.step()
            watch.start()
            checkpoints.publish(step, dst, dtype="bf16")
            following.result()
            watch.lap("publish")

            watch.start()
            consume(orchestrator.read(checkpoints.export("s3://bucket/out", dtype="bf16").wait()))
            watch.lap("export")

            watch.start()
            data = safetensors.torch.save({n: p.bfloat16() for n, p in model.named_parameters()})
            client.upload_fileobj(io.BytesIO(data), "bucket", "peer")
            client.download_fileobj("bucket", "peer", received := io.BytesIO())
            safetensors.torch.load(received.getvalue())
            watch.lap("boto3")
    took = watch.medians()
    report.ratio(
        "Through a bucket at 100 MB/s", took["publish"], "export and read", took["export"], 0.2
    )
    report.ratio("", took["publish"], "safetensors and boto3", took["boto3"])


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    report = Report()
    with scratch() as folder:
        for rate in (1e-6, 1e-5):
            with on_one_core():
                measure_patches(report, folder, rate)
        with bucket() as (proxy, client):
            measure_bucket(report, folder, proxy, client)
