"""Fingerprints and sketches, made on the device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator.tensors.fingerprints import fingerprints, sketches
from orchestrator.tensors.host_memory import STAGING_BYTES, to_host_together


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8], ids=str)
def test_a_fingerprint_sees_changes_that_sums_miss(dtype):
    torch.manual_seed(0)
    weight = (10 * torch.randn(1024, 1024)).to(dtype)
    one_bit, crossed = weight.clone(), weight.clone()
    one_bit.view(torch.uint8)[-1, -1] ^= 0x80
    crossed.view(torch.uint8)[:2, :32:16] += torch.tensor([[1, 255], [255, 1]], dtype=torch.uint8)
    changed = [-weight, 2 * weight, weight.flip(0), weight.flip(1), weight.T, one_bit, crossed]
    assert len({*fingerprints([each.cuda() for each in (weight, *changed)])}) == len(changed) + 1


def test_neither_depends_on_alignment_or_strides():
    weight = torch.randn(300, 700, device="cuda")
    for view in (weight.view(-1)[1:40_000], weight.T, weight[:, ::2]):
        assert len({*fingerprints([view, view.contiguous().clone()])}) == 1
        first, second = (each.values() for each in sketches([view, view.contiguous().clone()]))
        assert first == pytest.approx(second, abs=1e-4)


def test_a_sketch_is_alike_on_the_host_and_under_autocast():
    weight = torch.randn(300, 700)
    with torch.autocast("cuda", torch.float16):
        on_host, on_device = (each.values() for each in sketches([weight, weight.cuda()]))
    assert on_device == pytest.approx(on_host, abs=1e-4)


class WithoutIntegerProducts(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator is torch.ops.aten._int_mm.default:
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
        return operator(*arguments, **options or {})


def test_a_device_without_integer_products_gives_the_same_fingerprint():
    weight = torch.randn(300, 700, device="cuda")
    expected = fingerprints([weight])
    with WithoutIntegerProducts():
        assert fingerprints([weight]) == expected


def test_tensors_of_any_size_and_layout_reach_the_host_together():
    large = torch.arange(STAGING_BYTES // 4 + 99, dtype=torch.int32)
    on_host = [torch.tensor(True), large[:0], large, torch.randn(5, 3).T, large[:7].double()]
    torch.cuda._sleep(10**8)
    copies = to_host_together([each.cuda().clone() for each in on_host])
    assert all(copy.is_cpu and copy.is_contiguous() for copy in copies)
    assert all(map(torch.equal, copies, on_host))
