"""Saves and restores of 0.7 GiB on a local S3 server, beside boto3's parallel transfers."""

import io

import torch
from buckets import bucket
from measuring import ROUNDS, Report, Stopwatch, change, llama, local_tensors, train_step

from orchestrator import Checkpointer


def time_transfers(run, client):
    model, watch = llama(layers=4), Stopwatch()
    optimizer = torch.optim.AdamW(model.parameters())
    train_step(model, optimizer)
    tensors = local_tensors(model, optimizer)
    data = b"".join(tensor.numpy().tobytes() for tensor in tensors)
    downloaded = io.BytesIO(bytes(len(data)))
    with Checkpointer(run, model, optimizer) as checkpoints:
        for step in range(min(ROUNDS, 3) + 1):
            change(tensors)
            for name, transfer in {
                "save": lambda step=step: checkpoints.save(step).wait(),
                "upload": lambda: client.upload_fileobj(io.BytesIO(data), "bucket", "peer"),
                "restore": checkpoints.restore,
                "download": lambda: client.download_fileobj("bucket", "peer", downloaded),
            }.items():
                watch.start()
                transfer()
                watch.lap(name)
            for listed in client.list_objects_v2(Bucket="bucket")["Contents"]:
                if listed["Key"].endswith(".safetensors"):  # the server keeps all in memory
                    client.delete_object(Bucket="bucket", Key=listed["Key"])
    return watch.medians()


def count_requests(run, proxy, **options):
    """Of a later save of a tiny model."""
    with Checkpointer(run, torch.nn.Linear(2, 2), **options) as checkpoints:
        for step in range(4):
            before = proxy.requests()
            checkpoints.save(step).wait()
        return proxy.requests() - before


if __name__ == "__main__":
    report = Report()
    with bucket() as (proxy, client):
        saving = count_requests("s3://bucket/kept", proxy)
        pruning = count_requests("s3://bucket/pruned", proxy, keep_last=1) - saving
        report.figure("Requests of a small save, and its prune", f"{saving:9} and {pruning}")
        for milliseconds in (0, 30):
            proxy.delay = milliseconds / 1000
            proxy.requests()
            took = time_transfers(f"s3://bucket/run-{milliseconds}", client)
            for ours, peer in (("save", "upload"), ("restore", "download")):
                title = f"S3 {ours}, {milliseconds} ms away"
                report.ratio(title, took[ours], f"boto3's {peer}", took[peer], 1.2)
