"""What `dtype` and `quantization` do to a model's perplexity, on the language reference that comes with Python.

python -m benchmarks.perplexity path/to/SmolLM2-135M-Instruct --engine cpu
"""

from __future__ import annotations

import argparse
import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

import httpx
from tokenizers import Tokenizer

from .overheads import server

SETTINGS = ['dtype = "f32"', 'dtype = "bf16"', 'quantization = "int8"', 'quantization = "int4"']
WINDOW_TOKENS = 512


def perplexity(url: str, windows: list[list[int]]) -> float:
    request = {"model": "model", "prompt": windows, "max_tokens": 0, "echo": True, "logprobs": 0}
    answer = httpx.post(f"{url}/v1/completions", json=request, timeout=None, trust_env=False)
    assert answer.is_success, answer.text
    return math.exp(
        -fmean(own for choice in answer.json()["choices"] for own in choice["logprobs"]["token_logprobs"][1:])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--windows", type=int, default=8)
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(options.folder / "tokenizer.json"))
    articles = (tokenizer.encode(" ".join(text.split())).ids for text in dict.fromkeys(topics.values()))
    windows = [own[:WINDOW_TOKENS] for own in articles if len(own) >= WINDOW_TOKENS][: options.windows]
    print("| Setting | Perplexity |\n|---|--:|")
    with tempfile.TemporaryDirectory() as models:
        (folder := Path(models, "model")).mkdir()
        for file in options.folder.resolve().iterdir():
            if file.suffix in (".json", ".safetensors"):
                (folder / file.name).symlink_to(file)
        for setting in SETTINGS:
            (folder / "generation.toml").write_text(f'engine = "{options.engine}"\n{setting}')
            with server("--models", models) as (url, _):
                print(f"| `{setting}` | {perplexity(url, windows):.2f} |", flush=True)


if __name__ == "__main__":
    main()
