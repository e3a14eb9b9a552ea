"""Shows that the gradients of full-size models in bf16 are as close to f32 as those of PyTorch's autocast. Needs a GPU.

    python -m tests.sdk.torch.check_workloads train-bert-32x128 train-resnet50-64

The names are those of `benchmarks.workloads`. Dropout is turned off, since the two sides draw other masks.
"""

import copy
import multiprocessing
import sys

import torch

import tensorwire as tw
import tensorwire.torch as twt
from benchmarks.workload_models import WORKLOADS, parse

ALLOWED_RATIO = 1.5


def local_gradients(setup, autocasts):
    model = copy.deepcopy(setup.model).cuda()
    with torch.autocast("cuda", torch.bfloat16, enabled=autocasts):
        loss = setup.loss(model(setup.inputs.cuda()), setup.target.cuda())
    loss.backward()
    return [parameter.grad.cpu() for parameter in model.parameters()]


def remote_gradients(setup):
    """After one step of SGD, the momentum is the gradient."""
    optimizer = torch.optim.SGD(setup.model.parameters(), lr=1e-9, momentum=0.9)
    with tw.connect(engine="gpu") as session:
        batch, options = (setup.inputs, setup.target), {"dtype": torch.bfloat16, "progress": False}
        twt.Trainer(session, setup.model, setup.loss, optimizer, *batch, **options).step(*batch)
        return [optimizer.state[parameter]["momentum_buffer"].clone() for parameter in setup.model.parameters()]


def error_ratio(workload):
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    setup = workload.set_up()
    for module in setup.model.modules():
        module.training = not isinstance(module, torch.nn.Dropout) and not hasattr(module, "p")
        module.training &= not type(module).__name__.endswith("Attention")
    exact, autocast = (local_gradients(setup, autocasts) for autocasts in (False, True))
    torch.cuda.empty_cache()
    ours, theirs = (
        torch.stack([(got - want).norm() for got, want in zip(gradients, exact, strict=True)])
        for gradients in (remote_gradients(setup), autocast)
    )
    size, ratio = torch.stack([want.norm() for want in exact]).norm(), float(ours.norm() / theirs.norm())
    worst = float((ours / theirs).nan_to_num(0).max())
    print(f"{workload.name}: {ours.norm() / size:.1e}, {ratio:.2f} times autocast's; worst parameter {worst:.2f} times")
    return ratio


if __name__ == "__main__":
    workloads = list(map(parse, sys.argv[1:])) or [own for own in WORKLOADS if own.trains and own.dtype]
    with multiprocessing.get_context("fork").Pool(len(workloads)) as pool:
        sys.exit(not all(ratio < ALLOWED_RATIO for ratio in pool.map(error_ratio, workloads, chunksize=1)))
