"""One process of a `torchrun` job. It compares `DistributedDataParallel` on the device with PyTorch's on the CPU."""

import copy
import os
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import tensorwire as tw
import tensorwire.torch as twt
from tests.sdk.torch import models
from tests.sdk.torch.comparing import assert_close


def check_collectives(device, rank, size):
    for op, expected in (
        (dist.ReduceOp.SUM, size * (size - 1) / 2),
        (dist.ReduceOp.MAX, size - 1),
        (dist.ReduceOp.AVG, (size - 1) / 2),
    ):
        values = torch.full((2, 3), float(rank), device=device)
        dist.all_reduce(values[:, 1], op)
        assert values.tolist() == [[rank, expected, rank]] * 2
    stacked = torch.empty(2 * size, dtype=torch.int64, device=device)
    dist.all_gather_into_tensor(stacked, torch.tensor([rank, 7], device=device))
    assert stacked.tolist() == [own for other in range(size) for own in (other, 7)]
    dist.all_gather_object(names := [None] * size, "x" * rank)
    assert names == ["x" * other for other in range(size)]
    dist.gather_object("y" * rank, names if rank == 1 else None, dst=1)
    assert names == ["y" * other if rank == 1 else "x" * other for other in range(size)]
    with pytest.raises(tw.Unimplemented, match="no scatter"):
        dist.all_to_all_single(stacked, stacked.clone())
    dist.barrier()
    with pytest.raises(tw.Unimplemented, match="one group at most"):
        dist.new_group([rank], use_local_synchronization=True)


def check_training(device, rank, reference_group, compiles=False, **options):
    torch.manual_seed(rank)  # so the first process's weights must reach the others
    model = models.mlp(nn.BatchNorm1d(6))
    theirs = DistributedDataParallel(copy.deepcopy(model), process_group=reference_group, **options)
    ours = DistributedDataParallel(model.to(device), **options)
    if compiles:
        ours.compile(backend="tensorwire")
    optimizers = [torch.optim.SGD(own.parameters(), 0.1, momentum=0.9) for own in (ours, theirs)]
    for step in range(5):
        (x, y), losses = models.points(6), []
        for wrapped, optimizer, place in zip((ours, theirs), optimizers, (device, "cpu"), strict=True):
            if step == 3:
                with wrapped.no_sync():
                    F.cross_entropy(wrapped(-x.to(place)), y.to(place)).backward()
            losses.append(loss := F.cross_entropy(wrapped(x.to(place)), y.to(place)))
            loss.backward()
            if rank == 0 and step == 2:  # only this process cuts its program here
                loss.item()
            optimizer.step()
            optimizer.zero_grad()
        assert_close(losses[0].detach().cpu(), losses[1].detach())
    assert_close({name: own.cpu() for name, own in ours.state_dict().items()}, dict(theirs.state_dict()), 1e-4)
    return ours


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(4, 3) for _ in range(4))

    def forward(self, x, branch):
        return {"chosen": self.branches[branch](x), "ignored": self.branches[3](x)}


def check_unused_parameters(device, rank, reference_group, **options):
    """Weight decay shows whether a parameter that no process has used gets a gradient of 0 or none."""
    model, options = Branching(), options | {"find_unused_parameters": True}
    theirs = DistributedDataParallel(copy.deepcopy(model), process_group=reference_group, **options)
    ours = DistributedDataParallel(model.to(device), **options)
    batches = [models.points(4) for _ in range(4)]
    for wrapped, place in (ours, device), (theirs, "cpu"):
        optimizer = torch.optim.SGD(wrapped.parameters(), 0.1, weight_decay=0.5)
        for step, (x, y) in enumerate(batches):
            if step == 2:
                with wrapped.no_sync():
                    wrapped(x.to(place), 2 * rank)["chosen"].sum().backward()
            F.cross_entropy(wrapped(x.to(place), rank * step % 2)["chosen"], y.to(place)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close({name: own.cpu() for name, own in ours.state_dict().items()}, dict(theirs.state_dict()))


def check_sync_batch_norm(device, rank, size):
    """Against plain batch norm on the whole batch, of which the processes have unequal parts."""
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Conv1d(2, 3, 1, bias=False), nn.BatchNorm1d(3), nn.Tanh())
    ours = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)).to(device))
    optimizers = [torch.optim.SGD(own.parameters(), 0.1) for own in (ours, whole)]
    for _ in range(3):
        parts = [torch.randn(1 + 2 * index, 2, 4) + 3 for index in range(size)]
        (ours(parts[rank].to(device)).exp().sum() * size).backward()
        whole(torch.cat(parts)).exp().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close({name: own.cpu() for name, own in ours.module.state_dict().items()}, dict(whole.state_dict()), 1e-4)


def main(urls):
    warnings.simplefilter("error", twt.FallbackWarning)
    rank = int(os.environ["RANK"])
    device = twt.device(urls[rank % len(urls)], engine="cpu")
    dist.init_process_group("tensorwire")
    reference_group = dist.new_group(backend="gloo")
    check_collectives(device, rank, dist.get_world_size())
    with pytest.raises(tw.Unimplemented, match="static_graph"):
        DistributedDataParallel(models.mlp().to(device), static_graph=True)
    check_sync_batch_norm(device, rank, dist.get_world_size())
    for is_view in False, True:
        check_unused_parameters(device, rank, reference_group, gradient_as_bucket_view=is_view)
    check_training(device, rank, reference_group, gradient_as_bucket_view=True)
    check_training(device, rank, reference_group, compiles=True)
    model = check_training(device, rank, reference_group)
    model(torch.randn(4, 4, device=device)).sum().backward()
    if rank == 0:  # the others exit without waiting for this step
        assert model.module[0].weight.grad.isfinite().all()
        print("all is well")


if __name__ == "__main__":
    main(sys.argv[1:])
