"""Fine-tunes a pretrained language model on a text file, with an ordinary PyTorch loop on a tensorwire server.

python examples/fine_tune.py                                # an embedded server, and this project's manual as the text
python examples/fine_tune.py notes.txt --url http://gpu-node:8470 --steps 300 --batch 16 --bf16 --compile

It needs `pip install ".[torch]" transformers`, and downloads the model from the Hugging Face Hub.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensorwire.torch as twt

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("texts", nargs="*", type=Path, default=sorted((Path(__file__).parents[1] / "docs").glob("*.md")))
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
parser.add_argument("--url", help="the server; its token is read from TENSORWIRE_TOKEN")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch", type=int, default=2)
parser.add_argument("--length", type=int, default=64, help="tokens in each sample")
parser.add_argument("--bf16", action="store_true", help="mixed precision")
parser.add_argument("--compile", action="store_true", help="less work for the client at each step")
parser.add_argument("--save", type=Path, help="a folder for the fine-tuned model")
options = parser.parse_args()

device = twt.device(options.url)

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
text = "\n".join(path.read_text(encoding="utf-8") for path in options.texts)
tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
if len(tokens) < 2 * options.batch * options.length:
    parser.error(f"the text has {len(tokens)} tokens, which is fewer than two batches")
samples = tokens.unfold(0, options.length, options.length)
samples = samples[torch.randperm(len(samples))]
held_out, training = samples[: options.batch], samples[options.batch :]

model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
forward = torch.compile(model, backend="tensorwire") if options.compile else model
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, options.steps)


def loss_of(batch: torch.Tensor) -> torch.Tensor:
    batch = batch.to(device)
    with torch.autocast("tensorwire", torch.bfloat16, enabled=options.bf16):
        return forward(input_ids=batch, labels=batch, use_cache=False).loss


@torch.no_grad()
def held_out_loss() -> float:
    model.eval()
    return loss_of(held_out).item()


print(f"held-out loss before: {held_out_loss():.3f}")
model.train()
for step in range(1, options.steps + 1):
    loss = loss_of(training[torch.randint(len(training), [options.batch])])
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
print(f"held-out loss after: {held_out_loss():.3f}")

if options.save:
    model.save_pretrained(options.save)
    tokenizer.save_pretrained(options.save)
