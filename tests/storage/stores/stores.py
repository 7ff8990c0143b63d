"""What the tests on object stores share."""

import pytest
import safetensors.torch
from helpers import filled

from orchestrator import Checkpointer

only_az = pytest.mark.parametrize("store", ["az"], indirect=True)
only_s3 = pytest.mark.parametrize("store", ["s3"], indirect=True)
only_gs = pytest.mark.parametrize("store", ["gs"], indirect=True)


def in_ci(*protocols):
    """Run a test on these stores in CI, and on the others in the release suite."""
    marks = {name: () if name in protocols else pytest.mark.release for name in ("s3", "gs", "az")}
    stores = [pytest.param(name, marks=mark) for name, mark in marks.items()]
    return pytest.mark.parametrize("store", stores, indirect=True)


def save(run, *steps, **options):
    for step in steps:
        with Checkpointer(run, filled(step), **options) as checkpoints:
            checkpoints.restore(skip=["model", "rng"])  # to go on from the last step
            checkpoints.save(step)


def download(store, uri):
    return safetensors.torch.load(store.client.cat_file(uri))


def writes(request, name):
    """S3 and Azure have the name in the address, and GCS at the start of the body."""
    is_named = name in request.path.encode() + request.body[:400]
    return request.command in ("PUT", "POST") and is_named
