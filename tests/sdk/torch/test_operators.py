"""Each expression's value and gradients, against PyTorch's. A family is one model, since an export takes a while."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorwire.torch as twt
from tests.sdk.torch.comparing import assert_close, local_step

pytestmark = pytest.mark.slow

ELEMENTWISE = """
torch.add(x, y, alpha=2) - torch.sub(y, 1.5, alpha=3) + (2 - x) * y / (y.abs() + 1)
x.div(y, rounding_mode="floor").detach() + x.div(y, rounding_mode="trunc").detach()
torch.stack([(i - 3).div(2, rounding_mode="trunc"), (i - 3) // 2, (i - 3) % 2, (i - 3).fmod(2), i**2])
x.remainder(0.7) + x.fmod(-0.7)
x.abs().pow(y) + 2**x + x**3 + x.abs() ** 0.3 + x.exp2()
torch.stack([x < y, x <= 0, x > y, x >= 0, i == 1, i != 2, (x > 0) & ~(y > 0), (x > 0) | (y > 0) ^ (i > 1)])
torch.stack([x.logical_and(i), x.logical_or(i), x.logical_xor(i), i.logical_not(), x.log().isnan(), (1 / i).isinf()])
torch.where(x > 0, x, y * 2).masked_fill(i == 1, -math.inf).softmax(0).nan_to_num()[0].detach()
torch.maximum(x, y) + 2 * torch.minimum(x, y) + torch.lerp(x, y, 0.3) + torch.addcmul(x, x, y)
(x - x.detach()).clamp(min=0) + x.clamp(-0.5, 0.5) + x.clamp(max=y)
F.hardtanh(x) + F.relu6(4 * x) + F.leaky_relu(x, 0.2) + F.relu(y) + F.hardshrink(x) + F.softshrink(y)
F.elu(x, 0.5) + F.selu(y) + F.celu(x, 2.0)
F.gelu(x) + 2 * F.gelu(y, approximate="tanh") + F.silu(x) + F.mish(y) + F.hardswish(4 * x) + F.hardsigmoid(4 * y)
0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))
0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (y + 0.044715 * torch.pow(x, 3.0))))
F.softplus(x) + F.softplus(y, 2, 1) + F.logsigmoid(x) + F.softsign(y) + x.sigmoid() + y.tanh()
F.prelu(x, y[0, :, 0, 0]) + F.glu(x, 1).sum()
x.exp() + x.abs().log() + x.abs().log2() + y.abs().log10() + x.abs().sqrt() + y.cosh().rsqrt() + x.exp().reciprocal()
(x * 1e-6).expm1() + (y * 1e-6).log1p() + (x * 1e-6).sinh()
x.expm1() + y.abs().log1p() + x.sinh() + y.cosh() + x.sin() + y.cos() + (x / 4).tan() + (-x).erf()
x.floor() + y.ceil() + x.round() + y.trunc() + x.sign() + x
torch.stack([(3 * x).long(), (3 * y).int(), x.bool()]) + i.double()
x.half().float() + torch.ones_like(y) + y.new_full((5,), 2) + torch.zeros_like(x, dtype=torch.long)
"""

SHAPES = """
x.permute(0, 2, 3, 1).reshape(2, -1, 4)[:, 1::3] + y[1, :, 2, -1]
x.transpose(1, 3).unsqueeze(2).squeeze().flatten(1).t()
torch.cat([x, y[:, :1], torch.empty(0)], 1).flip(1, -1).roll(2, 2)
torch.stack(x.unbind(1)[::-1]) * torch.stack(y.chunk(4, 1)).squeeze(2)
x.split([1, 3], 1)[1].repeat(2, 1, 2, 1, 1) + y[:, :1].expand(-1, 6, -1, -1)
x.repeat_interleave(2, 1)
(x[:, :1].expand(2, 4, 6, 5) * 2).exp().unsqueeze(0).reshape(8, 30)
F.pad(x, (1, -2, 0, 3), value=2.0)
F.pad(x, (1, 2, 3, 0), "reflect") + F.pad(y, (1, 2, 3, 0), "replicate") + F.pad(x, (1, 2, 3, 0), "circular")
x[:, i[0, 0]] + y[:, i[1, 0] - 4]
x[i[0, 0] % 2, :, i[1, 1]]
x.index_select(2, i[0, 0, 0]) + y[:, :, [0, 2, 2, 5, 1]]
x.gather(1, i) + y.take_along_dim(i, 1)
x.scatter(3, y.argsort(3)[..., :2], y[..., :2]) + x.scatter(1, i[:, :1], 3.0) + x.scatter_add(1, i, y)
x.index_add(2, i[0, 0, 0], y[:, :, :5]) + x.index_put((i[0, 0, 0] % 2,), y[0], accumulate=True)
assigned(x, (slice(None), slice(1, 3)), y[:, 2:]) + assigned(x, (..., slice(None, None, 2)), 1.0)
assigned(x, (0, 1), y[0, 0]) + assigned(x, y > 0, 0.5) + assigned(x, (slice(None), [2, 0]), y[0, 0])
x.tril(1) + y.triu(-1)
x.diagonal(1, 1, 3) + y.diag_embed().sum()
x.unfold(2, 3, 2)
F.unfold(x, 3, padding=1, stride=2)
F.pixel_shuffle(x, 2).flatten() + F.channel_shuffle(y, 2).flatten()
x[0, 0].clone().fill_diagonal_(-1.0) + torch.ones_like(y[0, 0]).fill_diagonal_(0) + x.masked_scatter(y > 0, y)
F.embedding_bag(i[0, 0, 0], x[0, 0], torch.tensor([0, 2, 2, 5]), padding_idx=1) + F.embedding_bag(i[0, :, 0], y[0, 0])
F.embedding_bag(i[0, 0], x[0, 0], mode="sum", per_sample_weights=y[0, 0])
F.embedding(i, x.view(-1, 5), padding_idx=1) + F.one_hot(i, 5)
"""

REDUCTIONS = """
x.sum((0, 2)) + y.mean((0, 2)) + x.sum() + y.mean() + x.prod(0).sum(1) + y[0, 0, 0].prod() + x.sum().sum(0)
x.amax((1, 2)) + y.amin((1, 2)) + x.max() + y.min()
x.round().detach().add(x - x.detach()).max(1)[0] + y.min(1, keepdim=True)[0].squeeze(1)
torch.stack([x.max(1)[1], x.argmax(1), y.argmin(1) + y.argmax(), i.sum(1), (x > 0).sum(1), (x > 0).cumsum(2)[:, 0]])
torch.stack([(x > 1).any(1), (x > -1).all(1) | (x > 9).any(), (i > 0).all(1) & (x < 9).all()])
x.var(1) + y.std(1, correction=0) + sum(torch.var_mean(x, 1)) + x.std()
x.norm(dim=1) + y.norm(1, 1) + x.norm(math.inf, 1) + y.norm(0.5, 1) + F.cosine_similarity(x, y)
F.normalize(x, dim=-1) + x.cumsum(2) + y.logsumexp(1, keepdim=True)
torch.cdist(x[0], y[0], 1.5) + torch.bucketize(i[0, :, :, :1] + 0, torch.tensor([1, 2]), right=True)
x.softmax(1) + y.log_softmax(-1)
x.topk(2, 2)[0] + y.topk(2, 2, largest=False)[1] + y.sort(2, descending=True)[0][:, :, :2]
"""

LAYERS = """
F.linear(x, y[0, 0], y[1, 0, :, 0]) + x @ y.mT + (x @ y[0, 0, 0]).unsqueeze(-1)
torch.addmm(y[0, 0, :, 0], x[0, 0], y[1, 1].T) + torch.addmm(y[0, 0, :, :1], x[0, 0], y[1, 1].T, beta=2, alpha=3)
torch.einsum("nchw,nkhw->nck", x, y) + torch.baddbmm(x[:, :, :4, 0], x[:, :, 0], y[:, :, 0].mT)
F.layer_norm(x, (6, 5), y[0, 0], y[1, 1]) + F.layer_norm(y, (5,)) + F.rms_norm(x, (5,), y[0, 0, 0])
y[0, 0, 0] * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1))
y * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)) + x * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 0.1)
F.group_norm(x, 2, y[0, :, 0, 0], y[1, :, 0, 0]) + F.instance_norm(x, weight=y[0, :, 0, 1])
F.local_response_norm(y, 3)
F.batch_norm(x, None, None, y[0, :, 0, 0], training=True) + F.batch_norm(x, torch.ones(4), torch.full((4,), 2.0))
attend(x, y, x, is_causal=True) + attend(x, y[:, :2], x[:, :2], enable_gqa=True, scale=0.3)
attend(x, y, y, y[..., :1].mT) + attend(x, y, y, (i[:, :1, None, :, 0] > 0) & torch.ones(6, 6).tril().bool())
attend(x, y, y, torch.ones(6, 6).triu().bool()) + attend(x, y, y, torch.full((6, 6), -math.inf).triu(1))
attend(x[:, :, :3], y, y, torch.ones(3, 6).tril(3).bool())
attend(x, *(t[:, :2, None].expand(2, 2, 2, 6, 5).reshape(2, 4, 6, 5) for t in (x, y)))
F.cross_entropy(x, i[:, 0], ignore_index=1) + F.cross_entropy(y, i[:, 0], label_smoothing=0.1, reduction="none")
F.cross_entropy(x, i[:, 0], torch.arange(4.0), ignore_index=1, label_smoothing=0.2)
F.cross_entropy(x, y.softmax(1)) + F.cross_entropy(x, y.softmax(1), torch.arange(4.0), label_smoothing=0.2)
F.nll_loss(x.log_softmax(1), i[:, 0]) + F.mse_loss(x, y) + F.l1_loss(x, y) + F.smooth_l1_loss(x, y)
F.binary_cross_entropy_with_logits(x, y.sigmoid()) + F.binary_cross_entropy(x.sigmoid(), (y > 0).float())
F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), torch.arange(5.0), reduction="none")
F.binary_cross_entropy((x + 200 * (i - 1)).sigmoid(), y.detach().sigmoid(), reduction="none")
F.multilabel_margin_loss(x[0, 0], i[0, 0] - 1, reduction="none")
(x * (i[:1, :1] > 0)).std((0, 1)) + sum(torch.std_mean(y * (i[:1, :1] > 0), (0, 1)))
F.kl_div(x.log_softmax(1), y.softmax(1), reduction="batchmean") + F.huber_loss(x, y)
"""

SPATIAL = """
F.conv2d(x, y[:, :, :3, :2], y[0, 0, 0, :2], stride=(2, 1), padding=(1, 0), dilation=(1, 2))
F.conv2d(x, y[0, :, None, :2, :2], padding="same", groups=4)
F.conv1d(x[..., 0], y[:, :2, :3, 0], groups=2).sum() + F.conv3d(x[:, None], y[:, None, :2, :2, :2], stride=2)
F.conv_transpose2d(x, y.transpose(0, 1)[..., :3, :3], stride=2, padding=1, output_padding=1, groups=2)
F.max_pool2d(x, 3, 2, 1, ceil_mode=True) + F.avg_pool2d(y, 3, 2, 1, ceil_mode=True)
F.max_pool1d(x[0], 2) + F.avg_pool1d(y[0], 2) + F.max_pool2d(x[0], (1, 2))
F.max_pool3d(x, 2) + F.avg_pool3d(y[None], 2, count_include_pad=False)
F.adaptive_avg_pool2d(x, (4, 3)) + F.adaptive_max_pool2d(y, (4, 3)) + F.adaptive_avg_pool2d(x, 1)
F.adaptive_avg_pool1d(x[0], 1) + F.adaptive_max_pool1d(y[0], 1)
F.interpolate(x, scale_factor=2) + F.interpolate(y, scale_factor=2, mode="bilinear")
F.interpolate(x, (4, 7)) + F.interpolate(y, (4, 7), mode="nearest-exact") + F.interpolate(x, (4, 7), mode="bilinear")
F.interpolate(x, scale_factor=1.7) + F.interpolate(y, scale_factor=1.7, mode="bilinear")
F.interpolate(x, (9, 4), mode="bilinear", align_corners=True) + F.interpolate(y, (9, 4), mode="bicubic")
F.grid_sample(x, y[..., :2], align_corners=False)
F.interpolate(x, (3, 2), mode="bilinear", antialias=True)
F.interpolate(x[0], 8, mode="linear").sum() + F.interpolate(y[None], (3, 7, 4), mode="trilinear", align_corners=True)
"""

FAMILIES = {
    "elementwise": ELEMENTWISE,
    "shapes": SHAPES,
    "reductions": REDUCTIONS,
    "layers": LAYERS,
    "spatial": SPATIAL,
}
NAMES = {"torch": torch, "F": F, "math": math, "attend": F.scaled_dot_product_attention}


def assigned(x, key, values):
    x = x.clone()
    x[key] = values
    return x


class Expressions(nn.Module):
    """Each has an `x` and a `y` of its own, and leaves its value in a buffer. The loss is a projection of them all."""

    def __init__(self, family):
        super().__init__()
        self.sources = family.strip().splitlines()
        self.xs, self.ys = (nn.ParameterList(torch.randn(2, 4, 6, 5) for _ in self.sources) for _ in "xy")
        self.register_buffer("i", torch.randint(4, (2, 4, 6, 5)))
        for place, value in enumerate(self.values()):
            self.register_buffer(f"value{place}", torch.zeros_like(value))

    def values(self):
        operands = zip(self.sources, self.xs, self.ys, strict=True)
        return [eval(source, NAMES | {"assigned": assigned, "x": x, "y": y, "i": self.i}) for source, x, y in operands]

    def forward(self, _):
        values = self.values()
        for place, value in enumerate(values):
            self.get_buffer(f"value{place}").copy_(value.detach())
        joined = torch.cat([value.flatten() for value in values if value.requires_grad])
        return {"loss": joined @ torch.arange(len(joined)).cos()}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients(session, family):
    def optimizer(model):
        return torch.optim.SGD(model.parameters(), 1024)

    def by_source(state):
        values, moves = {}, {}
        for place, source in enumerate(model.sources):
            values[source] = state[f"value{place}"]
            moves[source] = torch.stack([state[name] - start[name] for name in (f"xs.{place}", f"ys.{place}")])
        return values, moves

    model, inputs = Expressions(FAMILIES[family]), (torch.zeros(1),)
    start, twin = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    trainer = twt.Trainer(session, model, None, optimizer(model), inputs)
    trainer.step(*inputs)
    local_step(twin, None, optimizer(twin), inputs)
    (values, gradients), expected = by_source(trainer.state_dict()), by_source(twin.state_dict())
    assert_close(values, expected[0])
    assert_close(gradients, expected[1], 1e-4)
