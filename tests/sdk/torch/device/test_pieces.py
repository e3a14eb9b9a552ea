"""Loops in which only a few operators get new shapes, as in `generate()`."""

import pytest
import torch
import torch.nn.functional as F

import tensorwire as tw
import tensorwire.torch as twt

from .comparing import check

LAYERS = 6


class Decoder:
    def __init__(self, device):
        self.table, *self.weights = (own.to(device) for own in torch.randn(1 + LAYERS, 4, 4))
        self.caches = [torch.zeros(1, 4).to(device) for _ in range(LAYERS)]

    def step(self, token, count, index=0):
        x, total = self.table[token], torch.empty(2, 4, device=token.device)
        for layer, weight in enumerate(self.weights):
            for _ in range(3):
                x = (x @ weight).tanh().mul_(1 + 0.1 * layer + 0.01 * count) + 0.5
            x.exp()  # which nothing needs
            total[layer % 2] = x[0]
            if layer == 3:
                x = x + F.embedding(token + index, self.table)
            self.caches[layer] = torch.cat([self.caches[layer], x])
            x = self.caches[layer].mean(0, keepdim=True)
        return torch.cat([x, total]).cpu()


def test_a_growing_cache_builds_only_the_nodes_that_read_it(proxy, proxied, builds):
    counts = []

    def decoded(device):
        decoder, token, results = Decoder(device), torch.tensor([1]).to(device), []
        for count in range(5):
            results.append(decoder.step(token, count))
            counts.append((len(proxy.executions), len(builds)))
        return results, decoder.caches

    check(decoded, twt.device(proxied))
    (requests, built), (later_requests, later_built) = counts[3:5]
    assert later_requests == requests + 1
    assert [len(own.nodes) for own in builds[built:later_built]] == [2, 3]


def test_an_error_in_a_piece_names_its_operator(device, builds):
    decoder, token = Decoder(device), torch.tensor([1]).to(device)
    for count in range(3):
        decoder.step(token, count)
    with pytest.raises(tw.IndexOutOfRange, match=r"aten.embedding.default at .*test_pieces.py:\d+ failed"):
        decoder.step(token, 3, index=3)
    assert len(builds[-1].nodes) < 20
    torch.tensorwire.synchronize()
    assert (decoder.table + 1).isfinite().all()
