"""Text generation through HTTP, beside Transformers in the same run.

python -m benchmarks.generation 1b --engine gpu
python -m benchmarks.generation 8b --engine gpu --quantizations int4
python -m benchmarks.generation path/to/SmolLM2-135M-Instruct --engine cpu --streams --gguf smol-bf16.gguf

`1b` and `8b` are random bf16 weights in the shapes of Llama 3.2 1B and 3.1 8B, and `tiny` is for a rehearsal. On a GPU
the peer has a static cache, and so is compiled with CUDA graphs. On a CPU it is eager, in the faster of f32 and bf16.
Our rows come first, since the peer takes minutes to compile. Every prompt is new, so no prefix is reused.
"""

from __future__ import annotations

import argparse
import copy
import json
import logging
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection
from logging.handlers import BufferingHandler
from pathlib import Path
from statistics import median
from typing import NamedTuple

import tokenizers
import torch
import transformers as hf

from tensorwire_service.server import EmbeddedServer
from tensorwire_service.settings import Settings

from .overheads import server

SHAPES = {"tiny": (256, 512, 2, 2, 1024), "1b": (2048, 8192, 16, 32, 128256), "8b": (4096, 14336, 32, 32, 128256)}
"""The hidden size, the MLP's size, the layers, the heads and the vocabulary."""
ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
PROMPT_TOKENS = 128
PROFILED_STEPS = 10
MOST_REGRET = 0.1
"""Rounding swaps tokens that are almost tied, which costs hundredths. A wrong token costs several units."""


class Work(NamedTuple):
    streams: int
    prompt_tokens: int
    new_tokens: int

    def __str__(self) -> str:
        return f"{self.streams} × ({self.prompt_tokens:,} in, {self.new_tokens} out)"

    def figure(self, seconds: float) -> str:
        rate = self.streams * self.new_tokens / seconds
        return f"{seconds * 1e3:,.1f} ms" if self.new_tokens == 1 else f"{rate:,.1f} tokens/s"

    def prompts(self, model: hf.PreTrainedModel) -> torch.Tensor:
        return torch.randint(model.config.vocab_size, (self.streams, self.prompt_tokens))


def load(name: str, device: str) -> hf.PreTrainedModel:
    if name not in SHAPES:
        return hf.AutoModelForCausalLM.from_pretrained(name).to(device).eval()
    hidden, inner, layers, heads, vocabulary = SHAPES[name]
    config = hf.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=max(heads // 4, 1),
        max_position_embeddings=131_072,
        rope_parameters=dict(ROPE),
        tie_word_embeddings=name == "1b",
    )
    with torch.device(device):
        return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def save(model: hf.PreTrainedModel, folder: Path) -> None:
    """With a tokenizer that spells each token as its number, so that a text shows which tokens were chosen."""
    model.save_pretrained(folder, max_shard_size="4GB")
    words = {str(token): token for token in range(model.config.vocab_size)}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0")).save(str(folder / "tokenizer.json"))


def stream(url: str, count: int, prompt: list[int]) -> list[int]:
    connection = HTTPConnection(url.removeprefix("http://"))
    request = {"model": "model", "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    connection.request("POST", "/v1/completions", json.dumps(request | {"stream": True}))
    response = connection.getresponse()
    body = response.read().decode()
    assert response.status == 200 and body.endswith("[DONE]\n\n"), body[-500:]
    chunks = (json.loads(event.removeprefix("data: ")) for event in body.split("\n\n")[:-2])
    tokens = list(map(int, "".join(chunk["choices"][0]["text"] for chunk in chunks).split()))
    assert len(tokens) == count
    return tokens


@torch.no_grad()
def regret(model: hf.PreTrainedModel, prompt: list[int], tokens: list[int]) -> float:
    """By how much the peer's largest logit exceeds its logit for our token, on average."""
    inputs = torch.tensor([prompt + tokens[:-1]], device=model.device)
    logits = model(inputs, logits_to_keep=len(tokens)).logits[0].float()
    return float((logits.max(1).values - logits[range(len(tokens)), tokens]).mean())


@torch.no_grad()
def rounded(model: hf.PreTrainedModel, quantization: str | None) -> hf.PreTrainedModel:
    """The peer with its weights on the levels that docs/generation.md describes, to check our tokens against."""
    if not quantization:
        return model
    model = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if not isinstance(layer, torch.nn.Linear):
            continue
        if quantization == "int8" or name == "lm_head":
            weights = layer.weight.float()
            steps, lowest, highest = weights.abs().amax(1, keepdim=True) / 127, -127, 127
        else:
            weights = layer.weight.float().view(-1, 32)
            low, high = weights.amin(1, keepdim=True).clamp(max=0), weights.amax(1, keepdim=True).clamp(min=0)
            steps = ((high - low) / 15).bfloat16().float()
            highest = 15 + (lowest := (low / steps).round().clamp(min=-15))
        levels = (weights / steps).round().clamp(lowest, highest) * steps
        layer.weight = torch.nn.Parameter(levels.view_as(layer.weight).to(layer.weight.dtype))
    return model


def timed(run: Callable[[], object], warm_ups: int, repeats: int) -> float:
    seconds = []
    for _ in range(warm_ups + repeats):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return median(seconds[warm_ups:])


def ours(url: str, model: hf.PreTrainedModel, work: Work, repeats: int) -> tuple[float, float]:
    """The seconds, and the regret of the last stream. Requests that arrive in another order meet new batch sizes."""
    last: list[list[int]] = []

    def run() -> None:
        prompts = work.prompts(model).tolist()
        last[:] = prompts[-1], list(threads.map(partial(stream, url, work.new_tokens), prompts))[-1]

    with ThreadPoolExecutor(work.streams) as threads:
        seconds = timed(run, 1 if work.streams == 1 else repeats, repeats)
    return seconds, regret(model, *last)


@torch.no_grad()
def peer(model: hf.PreTrainedModel, work: Work, repeats: int) -> float:
    """One token takes a plain forward pass."""
    is_compiled = model.device.type == "cuda"

    def run() -> None:
        prompts = work.prompts(model).to(model.device)
        if work.new_tokens == 1:
            model(prompts, logits_to_keep=1).logits.argmax().item()
            return
        model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            min_new_tokens=work.new_tokens,
            max_new_tokens=work.new_tokens,
            do_sample=False,
            cache_implementation="static" if is_compiled else None,
            pad_token_id=0,
        ).cpu()

    torch.compiler.reset()  # or the second batch size is compiled with dynamic shapes
    return timed(run, 1 + is_compiled, repeats)


def profile(models: str, model: hf.PreTrainedModel, works: list[Work]) -> None:
    """Prints the device's time in each kind of step, which a verbose server logs."""
    log, records = logging.getLogger("tensorwire.verbose"), BufferingHandler(sys.maxsize)
    with EmbeddedServer(Settings(models=Path(models), no_auth=True, verbose=True)) as embedded:
        log.handlers, log.propagate = [records], False
        for work in works:
            ours(embedded.url, model, work._replace(new_tokens=min(work.new_tokens, 2)), 1)
            records.flush()
            with ThreadPoolExecutor(work.streams) as threads:
                list(threads.map(partial(stream, embedded.url, work.new_tokens), work.prompts(model).tolist()))
            seconds, counts = defaultdict(float), Counter()
            for fields in (record.fields for record in records.buffer if record.fields["event"] == "step"):
                seconds[key := f"{fields['kind']} | {fields['shapes']}"] += fields["device_seconds"]
                counts[key] += 1
            print(f"\n{work}: {sum(seconds.values()) * 1e3:,.1f} ms in steps\n")
            print("| ms | Runs | µs each | Kind | Shapes |\n|--:|--:|--:|---|---|")
            for key in sorted(seconds, key=seconds.get, reverse=True)[:PROFILED_STEPS]:
                print(f"| {seconds[key] * 1e3:.1f} | {counts[key]} | {seconds[key] / counts[key] * 1e6:.1f} | {key} |")


def llama_cpp(gguf: Path, work: Work, repeats: int) -> float:
    """Without HTTP, and without sampling."""
    sizes = ["-p", "0", "-n", "0", "-pg", f"{work.prompt_tokens},{work.new_tokens}"]
    options = ["-t", str(torch.get_num_threads()), "-r", str(repeats), "-o", "json"]
    report = subprocess.run(["llama-bench", "-m", gguf, *sizes, *options], capture_output=True, check=True).stdout
    return median(json.loads(report)[0]["samples_ns"]) / 1e9


def bandwidth(model: hf.PreTrainedModel, tokens_a_second: float) -> str:
    """Each token reads every linear layer once."""
    layers = (layer for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    rate = sum(layer.weight.nbytes for layer in layers) * tokens_a_second
    card = torch.cuda.get_device_properties() if model.device.type == "cuda" else None
    peak = getattr(card, "memory_clock_rate", 0) * 2e3 * getattr(card, "memory_bus_width", 0) / 8
    return f"{rate / 1e9:,.0f} GB/s of weights" + (f", {rate / peak:.0%} of the card's peak" if peak else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="tiny, 1b, 8b, or a Hugging Face folder")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--streams", type=int, nargs="*", default=[32], help="besides one")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--long-prompt", type=int, default=2048, help="for the time to the first token; 0 skips it")
    parser.add_argument("--quantizations", nargs="*", default=[], choices=["int8", "int4"], help="for one stream")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--profile", action="store_true", help="shows where the device's time goes, and times nothing")
    parser.add_argument("--gguf", type=Path, help="the same model for llama-bench, which must be on the PATH")
    options = parser.parse_args()
    hf.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = load(options.model, "cuda" if options.engine != "cpu" and torch.cuda.is_available() else "cpu")
    single = Work(1, PROMPT_TOKENS, options.new_tokens)
    works = [Work(1, options.long_prompt, 1)] * bool(options.long_prompt)
    works += [single._replace(streams=count) for count in sorted({1, *options.streams})]
    seconds: dict[Work, float] = {}

    if not options.profile:
        print("| Work | Run by | Result | Our speed beside it | Notes |\n|---|---|--:|--:|---|")

    def show(work: Work, name: str, own: float, notes: str, is_peer: bool = True) -> None:
        ratio = f"{own / seconds[work]:.2f}×" if is_peer else ""
        print(f"| {work} | {name} | {work.figure(own)} | {ratio} | {notes} |", flush=True)

    with tempfile.TemporaryDirectory() as models:
        save(model, folder := Path(models, "model"))
        for quantization in [None, *options.quantizations]:
            settings = f'engine = "{options.engine}"\n' + (f'quantization = "{quantization}"' if quantization else "")
            (folder / "generation.toml").write_text(settings)
            if options.profile:
                profile(models, model, [single] if quantization else works)
                continue
            with server("--models", models, "--cpu-threads", str(torch.get_num_threads())) as (url, _):
                for work in [single] if quantization else works:
                    own, lost = ours(url, rounded(model, quantization), work, options.repeats)
                    notes = f"regret {lost:.3f}" + (": WRONG" if lost > MOST_REGRET else "")
                    if quantization:
                        notes += f"; {seconds[work] / own:.2f}× the speed without it"
                    elif work == single:
                        notes += f"; {bandwidth(model, work.new_tokens / own)}"
                    show(work, f"tensorwire, {quantization}" if quantization else "tensorwire", own, notes, False)
                    seconds.setdefault(work, own)

    dtypes = [model.dtype] if model.device.type == "cuda" else [torch.bfloat16, torch.float32]
    for work in [] if options.no_peer or options.profile else works:
        own, dtype = min((peer(model.to(dtype), work, options.repeats), str(dtype)) for dtype in dtypes)
        show(work, "Transformers", own, dtype)
    if options.gguf:
        show(single, "llama.cpp", llama_cpp(options.gguf, single, options.repeats), options.gguf.name)


if __name__ == "__main__":
    main()
