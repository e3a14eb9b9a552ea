"""Tiny random models, saved by Transformers itself, and a server for them."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import openai
import tokenizers
import torch
import transformers as hf

from tensorwire_service.server import EmbeddedServer
from tensorwire_service.settings import Settings

from ..helpers import Client

VOCABULARY = 320
END = 0
TEMPLATE = """{% for message in messages %}
{% if message.role == 'system' and not loop.first %}{{ raise_exception('the system speaks first') }}{% endif %}
<|start|>{{ message.role }}: {% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|start|>{{ speaker | default('assistant') }}:{% endif %}"""
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = "the quick brown fox jumps over the lazy dog, and then the system tells the user and the assistant a story"


def save_tokenizer(folder, template=TEMPLATE):
    """Byte-level BPE, in which every character beyond ASCII spans tokens."""
    own = tokenizers.ByteLevelBPETokenizer()
    own.train_from_iterator([_TEXT], VOCABULARY, 1, show_progress=False, special_tokens=["<|end|>", "<|start|>"])
    own = tokenizers.Tokenizer.from_str(own.to_str())
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=own, eos_token="<|end|>", pad_token="<|end|>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def randomized(model, seed=0):
    """Transformers starts biases at 0 and norms at 1, which would hide a fault in them."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_norm = weight.ndim == 1 and name.endswith("weight")
            weight.copy_(is_norm + 0.2 * torch.randn(weight.shape, generator=generator))
    return model.eval()


def config_of(family, **fields):
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 2200} if family == "gpt2" else _SIZES
    if family == "distilbert":
        sizes = {"dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 4}
    if family in ("llama", "mistral", "qwen2", "qwen3"):
        sizes = sizes | {"num_key_value_heads": 2, "max_position_embeddings": 2200}
    return hf.AutoConfig.for_model(
        family, **sizes | {"vocab_size": VOCABULARY, "eos_token_id": END, "bos_token_id": END} | fields
    )


def save_decoder(folder, family="llama", settings='engine = "cpu"', stored=torch.float32, shard="1GB", **fields):
    """Returns the model in f32."""
    model = randomized(hf.AutoModelForCausalLM.from_config(config_of(family, **fields)))
    with torch.no_grad():
        for weight in model.parameters():
            weight.data = weight.data.to(stored)
    model.save_pretrained(folder, max_shard_size=shard)
    save_tokenizer(folder)
    (folder / "generation.toml").write_text(settings)
    return model.float()


@contextlib.contextmanager
def serving(folder, **settings):
    """The `openai` client, with a plain one as `http`."""
    with (
        EmbeddedServer(Settings(models=folder, **settings)) as server,
        Client(server.url, server.token) as http,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.token, max_retries=0) as client,
    ):
        client.http = http
        yield client


def random_tokens(count, seed=0):
    return torch.randint(2, VOCABULARY, [count], generator=torch.Generator().manual_seed(seed)).tolist()


@torch.no_grad()
def logprobs_of(model, tokens):
    return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def greedy(model, prompt, count, **options):
    """The tokens that Transformers generates, if no token ends the text."""
    tokens = torch.tensor([prompt])
    options |= {"max_new_tokens": count, "do_sample": False, "eos_token_id": VOCABULARY, "pad_token_id": END}
    return model.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), **options)[
        0, len(prompt) :
    ].tolist()


def complete(client, model, prompt, count, extra=None, **options):
    """Greedy unless the options say otherwise, and with no end but `count`."""
    options = {"temperature": 0, "extra_body": {"ignore_eos": True} | (extra or {})} | options
    return client.completions.create(model=model, prompt=prompt, max_tokens=count, **options)


def text_of(completion):
    return completion.choices[0].text


def at_once(function, *columns):
    with ThreadPoolExecutor(len(columns[0])) as threads:
        return list(threads.map(function, *columns))
