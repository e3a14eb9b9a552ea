"""PyTorch models take more shapes than the server keeps launches for."""

import copy

import torch

import tensorwire.torch as twt


def test_inference_and_training(limited):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), *(torch.nn.LogSoftmax(-1) for _ in range(66)))
    twin, session = copy.deepcopy(model), limited(max_built_launches=250)
    batches = [torch.randn(size, 4) for size in (2, 3, 4, 5, 2)]
    remote = twt.load(session, copy.deepcopy(model).eval(), batches[0])
    with torch.no_grad():
        for x in batches:
            torch.testing.assert_close(remote(x), twin(x), rtol=1e-4, atol=1e-4)

    loss = torch.nn.functional.mse_loss
    trainer = twt.Trainer(session, model, loss, torch.optim.SGD(model.parameters(), 0.1), batches[0], batches[0])
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    for x in batches:
        optimizer.zero_grad()
        (expected := loss(twin(x), x)).backward()
        optimizer.step()
        torch.testing.assert_close(trainer.step(x, x), expected.detach(), rtol=1e-4, atol=1e-4)
    assert session._queue.driver.run(session._queue.endpoint.ask("GET", "/v1/cache"))["evictions"] >= 5
