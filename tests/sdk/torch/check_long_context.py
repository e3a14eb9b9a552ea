"""Shows that a Llama in mixed precision is as close to f32 as PyTorch's autocast is, at 2,048 tokens.

    python -m tests.sdk.torch.check_long_context --engine opencl

The weights are random, so nothing is downloaded. PyTorch runs on its GPU if it has one.
"""

import argparse
import copy
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import tensorwire as tw
import tensorwire.torch as twt
from tensorwire_service.server import EmbeddedServer

TOKENS = 2048
MARGIN = 1.25
"""How many times autocast's error ours may be. Narrowed positions make it 10 times or more."""
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class ProductRotary(torch.nn.Module):
    """Rotary tables from a matrix product in a region without autocast, as transformers up to 5.17 computes them."""

    def __init__(self, inv_freq):
        super().__init__()
        self.register_buffer("inv_freq", inv_freq.clone(), persistent=False)

    def forward(self, x, position_ids):
        with torch.autocast(x.device.type, enabled=False):
            angles = (self.inv_freq[None, :, None].float() @ position_ids[:, None, :].float()).transpose(1, 2)
            angles = torch.cat([angles, angles], -1)
            return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class Llama(torch.nn.Module):
    def __init__(self, width, layers, product_rotary=True):
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers, "vocab_size": 64}
        heads = {"num_attention_heads": max(2, width // 64), "num_key_value_heads": max(1, width // 128)}
        # Weights this large make attention sharp, so that the logits depend on the positions.
        self.inner = LlamaForCausalLM(
            LlamaConfig(initializer_range=1.5 / width**0.5, use_cache=False, **sizes, **heads)
        )
        if product_rotary:
            self.inner.model.rotary_emb = ProductRotary(self.inner.model.rotary_emb.inv_freq)

    def forward(self, input_ids, position_ids):
        mask = torch.ones_like(input_ids)
        return self.inner(input_ids=input_ids, attention_mask=mask, position_ids=position_ids).logits


def batch():
    return torch.randint(64, (1, TOKENS)), torch.arange(TOKENS)[None]


def distance(values, exact):
    return float((values.double() - exact.double()).norm() / exact.double().norm())


def loss_of(logits, tokens):
    return torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:])


def local_run(model, inputs, dtype=None):
    """PyTorch's logits, and its gradients as one vector."""
    model, inputs = copy.deepcopy(model).to(DEVICE), [own.to(DEVICE) for own in inputs]
    with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
        logits = model(*inputs)
        loss = loss_of(logits, inputs[0])
    gradients = torch.autograd.grad(loss * 1024, list(model.parameters()))  # scaled, or f16 would lose them
    return logits.detach().cpu(), torch.cat([own.flatten() for own in gradients]).cpu() / 1024


def remote_logits(session, model, inputs, dtype):
    with torch.no_grad():
        return twt.load(session, model, inputs, dtype=dtype, progress=False)(*inputs)


def remote_gradients(session, model, inputs, dtype):
    """From one step of SGD at a rate of 1."""
    trained = copy.deepcopy(model)
    optimizer = torch.optim.SGD(trained.parameters(), 1.0)
    trainer = twt.Trainer(session, trained, loss_of, optimizer, inputs, inputs[0], dtype=dtype, progress=False)
    trainer.step(*inputs, inputs[0])
    after = trainer.state_dict()
    return torch.cat([(before.detach() - after[name]).flatten() for name, before in model.named_parameters()])


def export_onnx(model, inputs, path):
    with warnings.catch_warnings(action="ignore"):  # the newer exporter needs another package
        torch.onnx.export(model, inputs, path, input_names=["ids", "positions"], output_names=["y"], dynamo=False)


def onnx_logits(session, path, inputs, name):
    outputs = session.load_onnx(path, compute_dtype=name)({"ids": inputs[0].numpy(), "positions": inputs[1].numpy()})
    return torch.tensor(outputs["y"].numpy())


def comparisons(session, model, path):
    """Yields what was compared, our distance from PyTorch's f32, and autocast's."""
    inputs = batch()
    logits, gradients = local_run(model, inputs)
    theirs = {name: local_run(model, inputs, dtype) for name, dtype in DTYPES.items()}
    for name, dtype in DTYPES.items():
        ours = remote_logits(session, model, inputs, dtype)
        yield f"PyTorch, {name} logits", distance(ours, logits), distance(theirs[name][0], logits)
    ours = remote_gradients(session, model, inputs, torch.bfloat16)
    yield "PyTorch, bf16 gradients", distance(ours, gradients), distance(theirs["bf16"][1], gradients)
    if path:
        export_onnx(model, inputs, path)
        for name in DTYPES:
            ours = onnx_logits(session, path, inputs, name)
            yield f"ONNX, {name} logits", distance(ours, logits), distance(theirs[name][0], logits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="opencl")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--no-onnx", action="store_true", help="skip the ONNX export, which needs the package onnx")
    options = parser.parse_args()
    torch.manual_seed(0)
    model, passed = Llama(options.width, options.layers, product_rotary=False).eval(), True
    with (
        EmbeddedServer() as server,
        tw.connect(server.url, token=server.token, engine=options.engine) as session,
        tempfile.TemporaryDirectory() as folder,
    ):
        print(f"Relative distance from f32 at {TOKENS} tokens; PyTorch {torch.__version__} on {DEVICE}")
        for what, ours, theirs in comparisons(session, model, None if options.no_onnx else Path(folder, "llama.onnx")):
            passed &= ours <= MARGIN * theirs
            print(f"{what:26} tensorwire {ours:.2e}  autocast {theirs:.2e}  ratio {ours / theirs:.2f}", flush=True)
    sys.exit(0 if passed else f"some error is over {MARGIN} times that of autocast")


if __name__ == "__main__":
    main()
