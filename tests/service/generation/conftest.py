from types import SimpleNamespace

import pytest
import transformers as hf

from .helpers import save_decoder, serving

TOKENS = 'alice = "token-of-alice"\nbob = "token-of-bob"\n'


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """One Llama as `tiny`, and again as `tight`, whose cache has 12 pages and whose prefills take 16 tokens."""
    folder = tmp_path_factory.mktemp("models")
    model = save_decoder(folder / "tiny")
    save_decoder(folder / "tight", settings='engine = "cpu"\ncache_size = "48KiB"\nmax_prefill_tokens = 16')
    (folder / ".tokens.toml").write_text(TOKENS)
    with serving(folder, token_file=folder / ".tokens.toml") as client:
        yield SimpleNamespace(
            folder=folder, client=client, model=model, tokenizer=hf.AutoTokenizer.from_pretrained(folder / "tiny")
        )
