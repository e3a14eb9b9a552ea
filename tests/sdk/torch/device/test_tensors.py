"""Tensors of the device behave as those of any other."""

import contextlib
import copy
import io
import pickle
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import tensorwire as tw
import tensorwire.torch as twt

from ..comparing import assert_close
from .comparing import check


def random_view(x, chance):
    for _ in range(3):
        axis = chance.randrange(x.ndim)
        x = chance.choice(
            [
                lambda x, axis: x.transpose(0, axis),
                lambda x, axis: x.movedim(axis, 0)[chance.randrange(x.shape[axis]) :: chance.randint(1, 2)],
                lambda x, axis: x.select(axis, chance.randrange(x.shape[axis])).unsqueeze(0),
                lambda x, axis: x.view(2, -1) if x.is_contiguous() and x.numel() % 2 == 0 else x,
                lambda x, axis: x.diagonal().unsqueeze(0),
            ]
        )(x, axis)
    return x


@pytest.mark.parametrize("seed", [0, *(pytest.param(own, marks=pytest.mark.exhaustive) for own in range(1, 20))])
def test_views_see_each_others_writes(device, seed):
    def written(device):
        chance, base = random.Random(seed), torch.randn(6, 4, 3).to(device).permute(1, 0, 2) + 1
        views = [random_view(base, chance) for _ in range(8)]
        snapshot = base.clone()
        for place, view in enumerate(views):
            view.mul_(0.5).add_(place) if place % 2 else view.copy_(torch.randn(view.shape))
        return base, views, snapshot, base.unfold(1, 3, 2).sum(-1)

    check(written, device)


def test_changing_offsets_and_numbers_build_no_further_programs(device, builds):
    rows = torch.randn(20, 3)
    remote = rows.to(device)
    for start in range(8):
        assert_close((remote[start : start + 4] * (start + 0.5)).cpu(), rows[start : start + 4] * (start + 0.5))
    assert len(builds) == 2


@pytest.mark.opencl_sample()
def test_shapes_that_depend_on_values(each_device):
    def selected(device):
        x, labels = torch.randn(4, 5).to(device), torch.randint(4, (9,)).to(device)
        y = x.clone()
        y[x > 0] = x[x > 0].square()
        return y, x.lt(0).nonzero(), labels.unique(return_inverse=True, return_counts=True), labels.bincount()

    check(selected, each_device)


def test_saving_copying_and_printing(device):
    base = torch.arange(6.0).to(device) * 2
    state, file = {"base": base, "view": base[2:].view(2, 2).t(), "mask": base > 3}, io.BytesIO()
    torch.save(state, file)
    loaded = [torch.load(io.BytesIO(file.getvalue()), map_location=own) for own in (None, "cpu")]
    copies = [*loaded, copy.deepcopy(state), pickle.loads(pickle.dumps(state))]
    assert [own["view"].device.type for own in copies] == ["tensorwire", "cpu", "tensorwire", "tensorwire"]
    assert all(own["view"].tolist() == [[4, 8], [6, 10]] and own["mask"].sum() == 4 for own in copies)
    for own in copies[:3]:
        own["base"].zero_()
        assert not own["view"].any()
    assert repr(base[:2]) == "tensor([0., 2.], device='tensorwire:0')"


def test_an_error_names_the_operator_and_the_line(device):
    table, total = torch.ones(3, 2, device=device), torch.zeros(2, device=device)
    torch.tensorwire.synchronize()
    line = sys._getframe().f_lineno + 1
    total += F.embedding(torch.tensor([3], device=device), table)[0]
    with pytest.raises(tw.IndexOutOfRange, match=rf"aten.embedding.default at .*test_tensors.py:{line} failed"):
        torch.tensorwire.synchronize()
    assert (total + table[0]).tolist() == [1, 1]


def test_wrong_arguments_raise_pytorchs_errors_at_once(device):
    x = torch.ones(2, 3, device=device)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        x @ x
    with pytest.raises(RuntimeError, match="single memory location"):
        x[:1].expand(2, 3).add_(1)
    with pytest.raises(tw.InvalidArguments, match="there is one device"):
        x.to("tensorwire:1")


def test_a_rare_operator_runs_on_the_client_with_one_warning(device):
    x = torch.randn(3, 3)
    with pytest.warns(twt.FallbackWarning, match=r"aten.linalg_inv_ex at .*test_tensors.py") as caught:
        results = [x.to(device).inverse() for _ in range(2)]
    assert len(caught) == 1
    assert_close((results[1] + 0).cpu(), x.inverse())


def test_memory_is_freed_as_tensors_die(device, session, usage):
    def held():
        torch.tensorwire.synchronize()
        return usage(session.id)["used_bytes"]

    x = torch.ones(2**18, device=device)
    for _ in range(3):
        x = x + 1
        assert held() < 2.5 * 2**20
    del x
    assert held() < 2**16


def test_draws_follow_the_seed_and_have_pytorchs_distributions(device):
    def draws():
        weights = torch.tensor([1.0, 0, 3], device=device)
        drawn = torch.randn(4000, device=device), torch.randint(5, (4000,), device=device)
        return torch.stack([*drawn, F.dropout(drawn[0] ** 0, 0.25), weights.multinomial(4000, True)]).cpu()

    first, second = draws(), draws()
    torch.manual_seed(0)
    assert torch.equal(draws(), first) and not (first == second).all(1).any()
    torch.testing.assert_close(first.mean(1), torch.tensor([0, 2, 1, 1.5]), atol=0.08, rtol=0)
    torch.testing.assert_close(first.var(1), torch.tensor([1, 2, 1 / 3, 0.75]), atol=0.1, rtol=0)


@pytest.mark.skipif(type(torch.Generator) is type, reason="this PyTorch's class cannot be extended")
def test_a_generator_for_the_device_draws_the_cpus_sequence(device):
    def draws(device):
        generator = torch.Generator(device=device).manual_seed(1)
        return torch.randn(3, device=device, generator=generator), torch.randperm(9, device=device, generator=generator)

    check(draws, device)


@pytest.mark.slow
def test_a_seed_that_is_set_before_the_device_exists_applies_to_it():
    script = """if True:
        import torch, tensorwire.torch as twt
        torch.manual_seed(7)
        device = twt.device()
        first = torch.rand(8, device=device)
        torch.manual_seed(7)
        print(torch.equal(first, torch.rand(8, device=device)))
    """
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "True\n"


def test_tensors_follow_the_device_to_another_session_and_past_a_close(connect):
    first, second = connect(), connect()
    x = torch.ones(5000, device=twt.device(first)) * 2
    twt.device(second)
    y = x + 1
    assert y.sum().item() == 15000
    second.close()
    assert torch.equal(y.cpu(), torch.full([5000], 3.0))
    twt.device(first)
    assert (x + y).sum().item() == 25000


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt, tw.IndexOutOfRange])
def test_closing_the_session_keeps_the_trained_model(connect, ending):
    def train(device):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(80, 80), torch.nn.BatchNorm1d(80)).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for x in torch.randn(2, 8, 80):
            loss = F.cross_entropy(model(x.to(device)), torch.arange(8).to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model, optimizer, loss

    with pytest.raises(ending) if ending else contextlib.nullcontext(), connect() as session:
        model, optimizer, loss = train(device := twt.device(session))
        if ending is KeyboardInterrupt:
            raise ending
        if ending:
            invalid = F.embedding(torch.tensor([80], device=device), model[0].weight)

    torch.save([model.state_dict(), optimizer.state_dict()["state"]], file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    local, local_optimizer, local_loss = train("cpu")
    torch.testing.assert_close(saved, [local.state_dict(), local_optimizer.state_dict()["state"]])
    torch.testing.assert_close(model.cpu().state_dict(), local.state_dict())
    assert loss.item() == pytest.approx(local_loss.item(), 1e-5)
    if ending is tw.IndexOutOfRange:
        with pytest.raises(ending):
            invalid.cpu()


def test_lists_with_a_cpu_tensor_or_with_views_of_one_storage(device):
    def written(device):
        base, count = torch.arange(6.0, device=device), torch.tensor(1.0)
        torch._foreach_add_([base[:4], base[2:]], 1)
        torch._foreach_mul_([base, count], 2)
        return base, count

    check(written, device)


def test_a_default_device_and_inference_mode(device):
    with device, torch.inference_mode():
        layer, x = torch.nn.Conv2d(1, 2, 3), torch.rand(1, 1, 5, 5)
        y = F.interpolate(layer(x), 4, mode="bicubic")
        torch.tensorwire.synchronize()
    assert_close(y.cpu(), F.interpolate(F.conv2d(x.cpu(), layer.weight.cpu(), layer.bias.cpu()), 4, mode="bicubic"))


def test_a_model_keeps_its_parameters_and_their_ties(device):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    model.to(device)
    assert model[0].weight is model[1].weight is weight and weight.device == device


def test_a_loader_may_pin_its_batches(device):
    batches = DataLoader(torch.arange(4.0), batch_size=2, pin_memory=True)
    assert [own.to(device, non_blocking=True).sum().to("cpu", non_blocking=True).item() for own in batches] == [1, 5]


def test_changing_real_numbers_fill_integers_exactly(device):
    def filled(device):
        zeros = torch.zeros(2, dtype=torch.int64).to(device)
        return [(zeros.clone().fill_(own) % 100).cpu() for own in (1.5, 123456789.0)]

    check(filled, device)


def test_a_layer_sees_the_sign_of_a_conjugate(device):
    check(
        lambda device: F.linear(torch.randn(4, dtype=torch.cfloat).to(device).conj().imag, torch.eye(4).to(device)),
        device,
    )


@pytest.mark.skipif(torch.__version__ < (2, 12), reason="PyTorch cannot give a storage other memory")
def test_views_follow_a_tensor_that_grows(device):
    x = torch.arange(4.0, device=device)
    view = x[1:3]
    x.resize_(8)[2:] = 7
    assert view.tolist() == [1, 7]


def test_long_lists_that_differ_in_one_layout(device):
    def doubled(device):
        square, same = torch.randn(2, 2).to(device), [torch.randn(2, 2).to(device) for _ in range(16)]
        return [torch._foreach_mul([*same, last], 2)[-1] for last in (square, square.t(), square[0], square.long())]

    check(doubled, device)


def test_storages_can_be_made_on_the_device(device):
    storage = torch.UntypedStorage([1, 2, 3]).to(device=device)
    assert (storage.device, storage.cpu().tolist(), storage.new().nbytes()) == (device, [1, 2, 3], 0)
