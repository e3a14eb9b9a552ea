"""What the tests of attention and of the recurrent kinds share."""

import ml_dtypes
import numpy as np
import torch

from tensorwire_engine.programs.binding import resolve_json
from tests.engine.harness import Laid, run

_STAGES = 64
"""Each stage of a computation adds about an f32 rounding of its largest terms; no test here chains more."""


def as_double(inputs):
    tensors = {name: torch.from_numpy(laid.values.astype(np.float64)) for name, laid in inputs.items()}
    return {name: tensor.requires_grad_() for name, tensor in tensors.items()}


def with_gradients(outputs, tensors, upstream):
    """The outputs, and the gradient of each of `tensors` as `diff_`, in NumPy."""
    loss = sum((outputs[name.removeprefix("diff_")] * value).sum() for name, value in as_double(upstream).items())
    gradients = torch.autograd.grad(loss, list(tensors.values()), allow_unused=True, materialize_grads=True)
    both = outputs | {f"diff_{name}": gradient for name, gradient in zip(tensors, gradients, strict=True)}
    return {name: tensor.detach().numpy() for name, tensor in both.items()}


def train(engine, descriptor, inputs, upstream):
    """Runs `forward_training` and then `backward`, and returns the outputs of both but the workspace."""
    descriptor = descriptor | {name: laid.spec for name, laid in inputs.items() if not name.startswith("dropout_")}
    forward = run(engine, descriptor | {"prop": "forward_training"}, **inputs)
    arguments = resolve_json(descriptor | {"prop": "forward_training"}).arguments
    layouts = {name: desc.format or list(desc.strides) for name, (desc, _) in arguments.items()}
    results = {name: Laid(values, layouts[name]) for name, values in forward.items()}
    backward = run(engine, descriptor | {"prop": "backward"}, **inputs, **results, **upstream)
    return {name: values for name, values in (forward | backward).items() if name != "workspace"}


def assert_close(got, expected):
    """Within the f32 arithmetic's error, and one rounding to the result's dtype."""
    for name, values in got.items():
        wanted, info = expected[name], ml_dtypes.finfo(values.dtype)
        assert values.shape == wanted.shape, name
        slack = _STAGES * 2.0**-24 * np.abs(np.nan_to_num(wanted)).max(initial=1) + float(info.smallest_subnormal)
        np.testing.assert_allclose(values.astype(np.float64), wanted, float(info.eps) / 2, slack, err_msg=name)
