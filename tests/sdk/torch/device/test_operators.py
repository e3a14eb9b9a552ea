"""Operators that PyTorch's database lacks, or has only with easy samples. `make opinfo` checks the others."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import tensorwire as tw
from tensorwire.torch._device.composites import COMPOSITES
from tensorwire.torch._device.decompositions import decomposition_of
from tensorwire.torch._device.operators import rule_for
from tensorwire.torch._device.registration import aten_overloads

from .comparing import check


def with_gradients(function, *inputs):
    def results(device):
        given = [own.detach().to(device).requires_grad_(own.is_floating_point()) for own in inputs]
        result = function(*given)
        result.backward(torch.randn(result.shape).to(device))
        return result, [own.grad for own in given if own.grad is not None]

    return results


def test_every_core_operator_has_a_way_to_the_server():
    def is_handled(overload):
        is_generic = overload.is_view or overload.has_kernel_for_dispatch_key("CompositeExplicitAutograd")
        return is_generic or overload in COMPOSITES or rule_for(overload) or decomposition_of(overload)

    core = [own for own in aten_overloads() if torch.Tag.core in own.tags]
    unhandled = {own._opname for own in core if not (is_handled(own) or own._can_decompose())}
    assert len(core) > 150
    assert unhandled <= {"empty", "empty_strided", "resize_", "_local_scalar_dense", "_fft_r2c", "_fft_c2r"}


@pytest.mark.parametrize("ends", [[4, 4, 8], [0, 0, 8], [1, 2, 8]])
def test_grouped_products(device, ends):
    function = lambda rows, weights: torch._grouped_mm(rows, weights, torch.tensor(ends).int().to(rows.device))  # noqa: E731
    check(with_gradients(function, torch.randn(8, 4), torch.randn(3, 4, 8)), device)


def test_ctc_loss_with_repeats_no_labels_and_too_many(device):
    labels = torch.tensor([[1, 1, 2], [3, 0, 0], [2, 2, 2], [0, 0, 0]])

    def loss(scores, labels):
        return F.ctc_loss(scores, labels, [5, 3, 4, 2], [3, 1, 3, 0], reduction="none", zero_infinity=True)

    check(with_gradients(loss, torch.randn(5, 4, 4).log_softmax(2), labels), device)


@pytest.mark.exhaustive
@pytest.mark.parametrize("ratio", [2, -1])
def test_detection(each_device, ratio):
    from torchvision import ops

    def pooled(x, boxes, scores):
        kept = ops.nms(boxes.detach(), scores.detach(), 0.3)
        return ops.roi_align(x, [boxes.detach()[kept]], (2, 3), 0.5, ratio, aligned=True)

    corners = torch.rand(12, 2) * 10
    boxes = torch.cat([corners, corners + torch.rand(12, 2) * 12], 1)
    check(with_gradients(pooled, torch.randn(1, 2, 9, 9), boxes, torch.rand(12)), each_device)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.mul_(0.5),
        lambda x: x.mul_(x.float()),
        lambda x: torch._foreach_mul_([x], 0.5),
        lambda x: F.leaky_relu_(x),
        lambda x: 1 - (x > 1),
        lambda x: x.heaviside(x.float()),
        lambda x: x.addcdiv_(x, x),
        lambda x: x.float().index_add(0, x // 2, x),
        lambda x: x.float().index_put((x // 2,), x),
        lambda x: F.interpolate(x[None, None], 3, mode="linear"),
        lambda x: F.conv1d(x.double()[None, None], x.float()[None, None]),
        lambda x: F.layer_norm(x.float(), [2], x.double()),
        lambda x: F.binary_cross_entropy(x / 4, x // 2),
        lambda x: x.float()[:1].ldexp_(x),
        lambda x: x.half().masked_fill_(x > 1, -1e9),
    ],
)
def test_dtypes_that_only_pytorchs_kernels_check(device, function):
    with pytest.raises(RuntimeError) as expected:
        function(torch.tensor([1, 3]))
    with pytest.raises(RuntimeError, match=re.escape(str(expected.value)[:20])):
        function(torch.tensor([1, 3]).to(device))


@pytest.mark.parametrize("fill", [lambda x, v: x.masked_fill_(x > 1, v), lambda x, v: x.index_fill(0, x.long(), v)])
@pytest.mark.parametrize(
    ("dtype", "fits", "overflows"),
    [
        (torch.float16, -math.inf, -(10**9)),
        (torch.int8, 126.5, 128.0),
        (torch.uint8, -255, 256),
        (torch.int16, -7, 2**15),
    ],
)
def test_a_fill_value_must_fit_the_dtype(device, fill, dtype, fits, overflows):
    def filled(value, device):
        return fill(torch.tensor([0, 2, 2], dtype=dtype, device=device), torch.tensor(value, device=device)).cpu()

    check(lambda device: filled(fits, device), device)
    for where in ("cpu", device):
        with pytest.raises((RuntimeError, tw.TensorwireError), match="without overflow"):
            filled(overflows, where)


def test_results_of_mixed_dtypes(device):
    def results(device):
        x = torch.tensor([[-8.0, 2.5], [-0.75, 7.0]]).to(device)
        return (
            x.long().diagonal_scatter(x[1]),
            F.threshold(x.long(), -7.5, 2.5),
            F.huber_loss(x.bfloat16(), x),
            torch.native_layer_norm(x.bfloat16(), [2], x[0], None, 1e-5)[0],
            x.long().histc(4) if x.device.type == "tensorwire" else x.trunc().histc(4).long(),
        )

    check(results, device)


def test_the_dtype_checks_pass_valid_calls_and_follow_the_default_dtype(device):
    def results(device):
        x = torch.tensor([1001, 4099]).to(device)
        try:
            torch.set_default_dtype(torch.bfloat16)
            narrow = x / 1
        finally:
            torch.set_default_dtype(torch.float32)
        scores, labels = torch.ones(9, 2, 4).log_softmax(2).to(device), torch.tensor([1, 2, 3]).to(device)
        loss = F.ctc_loss(scores, labels, torch.tensor([9, 8]), torch.tensor([2, 1]))
        return narrow, x / 1, 10**4 // x, x.repeat_interleave(x // 1000, output_size=5), loss

    check(results, device)


def test_large_valid_operands_get_no_stand_ins(device, monkeypatch):
    x, sizes, full = torch.ones(8, 16, 32, dtype=torch.bfloat16, device=device), [], torch.full
    scale = torch.ones(32, device=device)
    monkeypatch.setattr(torch, "full", lambda shape, *a, **k: sizes.append(math.prod(shape)) or full(shape, *a, **k))
    F.layer_norm(x, [32], scale), F.group_norm(x.mT, 4, scale), (x > 0).repeat(2, 1, 1), x.short() + x.int()
    assert 0 < max(sizes) <= 4**3


def test_autocast_takes_the_mixtures_that_it_does_on_cuda(device):
    from torchvision.ops import roi_align

    def results(x, grid, boxes, scale):
        rows = torch.zeros(2, 4, device=x.device)
        rows[torch.tensor([1], device=x.device)] = F.layer_norm(x[0, 0, :1], [4])
        masked = F.layer_norm(x, [4]).masked_fill(x > 0, torch.finfo(torch.float32).min)
        sampled = F.grid_sample(x, grid, align_corners=True)
        return sampled, roi_align(x, boxes, 2), F.layer_norm(rows, [4], scale), masked

    given = torch.randn(1, 2, 4, 4).bfloat16(), torch.rand(1, 3, 3, 2), torch.tensor([[0, 0, 1, 3, 3.0]])
    given += (torch.rand(4).bfloat16(),)
    with torch.autocast("tensorwire", torch.bfloat16):
        found = results(*(own.to(device) for own in given))
    expected, head = results(*(own.float() for own in given)), torch.eye(2)
    found, expected = (*found, F.linear(found[1], head.to(device))), (*expected, F.linear(expected[1], head))
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours.float().cpu(), theirs, rtol=2**-6, atol=2**-8)


def test_integers_take_the_common_dtype_first(device):
    def results(device):
        x, bound = torch.tensor([1, 200], dtype=torch.uint8).to(device), torch.tensor(301).to(device)
        return x.clamp(max=bound), x.where(x > 1, bound), x.float().addcmul_(x, x), x.long().addcmul(x, x, value=2)

    check(results, device)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.embedding(x.detach()[0].long(), x, sparse=True).sum().backward(),
        lambda x: torch.eye(2).to_sparse().to(x.device),
        lambda x: x.to_sparse(),
    ],
)
def test_sparse_tensors_are_refused(device, function):
    with pytest.raises(tw.Unimplemented, match="a sparse tensor, and the device has none"):
        function(torch.ones(2, 2, device=device, requires_grad=True))
