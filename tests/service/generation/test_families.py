"""Each family's log probabilities, against Transformers'."""

import copy
import json
import shutil

import numpy as np
import openai
import peft
import pytest
import safetensors.torch
import torch
import transformers as hf

from tensorwire_engine.compiler.primitive import Primitive
from tensorwire_engine.engines import Engines
from tensorwire_service.generation import catalog
from tensorwire_service.generation.models import load_adapter, load_model
from tests.engine.backends.opencl.cores import engine_with

from ..helpers import eventually
from .helpers import complete, greedy, logprobs_of, random_tokens, save_decoder, save_tokenizer, serving

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 256, "rope_theta": 1000.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 550, "rope_theta": 1000.0}


def more(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def scored(client, name, prompt, count):
    """The log probabilities of the prompt and of a greedy continuation, and the largest at each position."""
    (choice,) = complete(client, name, prompt, count, echo=True, logprobs=1).choices
    largest = [max(own.values()) for own in choice.logprobs.top_logprobs[1:]]
    return np.array(choice.logprobs.token_logprobs[1:]), np.array(largest)


def check(client, name, model, length, count=4):
    tokens = random_tokens(length)
    found, largest = scored(client, name, tokens, count)
    for _ in range(count):
        wanted = logprobs_of(model, tokens)
        tokens.append(int(wanted[-1].argmax()))
    np.testing.assert_allclose(found, wanted[range(len(wanted)), tokens[1:]], atol=1e-4)
    np.testing.assert_allclose(largest, wanted.max(1).values, atol=1e-4)


@pytest.mark.parametrize("length", [150, more(2100)])
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True, "stored": torch.bfloat16, "shard": "20KB"}),
        more("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "hidden_act": "gelu"}),
        more("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}, "stored": torch.float16}),
        more("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 3.0}}),
        more("llama", {"rope_parameters": YARN | {"truncate": False}, "head_dim": 16}),
        more("mistral", {"sliding_window": 40}),
        more("qwen2", {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}),
        (
            "qwen3",
            {
                "head_dim": 16,
                "rope_parameters": YARN,
                "use_sliding_window": True,
                "sliding_window": 50,
                "max_window_layers": 1,
            },
        ),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ],
)
def test_log_probabilities_are_those_of_transformers(tmp_path, family, fields, length):
    model = save_decoder(tmp_path / "model", family, **fields)
    with serving(tmp_path) as client:
        check(client, "model", model, length)


@pytest.mark.exhaustive
@pytest.mark.parametrize("engine", ["numpy", pytest.param("opencl", marks=pytest.mark.opencl)])
def test_every_engine_generates(tmp_path, engine):
    model = save_decoder(tmp_path / "model", settings=f'engine = "{engine}"')
    with serving(tmp_path) as client:
        check(client, "model", model, 150)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("engine", "name", "dtype"),
    [
        ("cpu", "bf16", torch.bfloat16),
        ("cpu", "f16", torch.float16),
        pytest.param("opencl", "bf16", torch.bfloat16, marks=pytest.mark.opencl),
    ],
)
def test_16_bits_err_no_more_than_in_transformers(tmp_path, monkeypatch, engine, name, dtype):
    """On OpenCL, with the kernels that a large model gets on a GPU."""
    if engine == "opencl":
        tuning = engine_with(monkeypatch, "mma").device.tuning
        monkeypatch.setattr("tensorwire_engine.backends.opencl.device.tuning_for", lambda _: tuning)
    model = save_decoder(tmp_path / "model", settings=f'engine = "{engine}"\ndtype = "{name}"', head_dim=16)
    tokens = random_tokens(193)
    with serving(tmp_path) as client:
        found = scored(client, "model", tokens, 0)[0]
        decoded = [
            own.logprobs.token_logprobs for own in complete(client, "model", [tokens[:20]] * 2, 3, logprobs=0).choices
        ]
    continued = logprobs_of(model, tokens[:20] + greedy(model, tokens[:20], 2))[-3:].max(1).values
    wanted, theirs = (
        logprobs_of(model.to(own), tokens)[range(192), tokens[1:]].numpy() for own in (torch.float32, dtype)
    )
    assert 1e-4 < abs(found - wanted).mean() < abs(theirs - wanted).mean()
    np.testing.assert_allclose(decoded, [continued] * 2, atol=abs(theirs - wanted).max())


@pytest.mark.parametrize(
    ("engine", "bits"),
    [("cpu", 4), more("cpu", 8), pytest.param("opencl", 4, marks=[pytest.mark.opencl, pytest.mark.exhaustive])],
)
def test_quantized_weights_are_rounded_to_their_nearest_level(tmp_path, engine, bits):
    """The weights lie within 0.4 steps of known levels, and the ends of each group lie on them."""
    model = save_decoder(tmp_path / "model", settings=f'engine = "{engine}"\nquantization = "int{bits}"')
    generator, saved = torch.Generator().manual_seed(0), {}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            low, high, step = (-6, 9, 2**-5) if bits == 4 and name != "lm_head" else (-127, 127, 2**-8)
            levels = torch.randint(low + 1, high, layer.weight.shape, generator=generator).float()
            noise = 0.8 * torch.rand(levels.shape, generator=generator) - 0.4
            levels[:, ::32], levels[:, 1::32], noise[:, ::32], noise[:, 1::32] = low, high, 0, 0
            steps = step / (1 + torch.arange(len(levels))[:, None] % 2)
            layer.weight.data, saved[f"{name}.weight"] = levels * steps, (levels + noise) * steps
    edit_weights(lambda own: own | saved)(tmp_path / "model")
    with serving(tmp_path) as client:
        check(client, "model", model, 20)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        (
            "llama",
            {
                "target_modules": ["q_proj", "v_proj", "down_proj"],
                "rank_pattern": {"v_proj": 2},
                "alpha_pattern": {"layers.1.self_attn.q_proj": 3},
            },
        ),
        more("gpt2", {"target_modules": "all-linear", "use_rslora": True, "fan_in_fan_out": True}),
    ],
)
def test_an_adapter_that_appears_is_served_over_its_base(tmp_path, family, fields):
    model = save_decoder(tmp_path / "base", family)
    model.name_or_path = "some-org/base"
    with serving(tmp_path, model_poll_seconds=0.01) as client:
        check(client, "base", model, 20)
        tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **fields)).eval()
        for name, weight in tuned.named_parameters():
            if "lora_" in name:
                torch.nn.init.normal_(weight, std=0.2, generator=torch.Generator().manual_seed(len(name)))
        tuned.save_pretrained(tmp_path / "tuned", save_embedding_layers=False)
        eventually(lambda: [own.id for own in client.models.list()] == ["base", "tuned"])
        check(client, "tuned", tuned, 20)
        with tuned.disable_adapter():
            check(client, "base", tuned, 20)


@pytest.mark.parametrize(
    ("family", "is_tied", "vocabulary", "fields"),
    [
        ("llama", True, 330, {"modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]}),
        more("llama", True, 320, {"modules_to_save": ["embed_tokens"]}),
        more("llama", True, 320, {"modules_to_save": ["lm_head", "k_proj"]}),
        more("llama", True, 330, {}),
        more("qwen2", False, 320, {"target_modules": ["q_proj", "lm_head"], "bias": "all"}),
    ],
)
def test_an_adapter_may_replace_whole_tensors_and_add_tokens(tmp_path, family, is_tied, vocabulary, fields):
    model = save_decoder(tmp_path / "base", family, tie_word_embeddings=is_tied)
    base, model.name_or_path = copy.deepcopy(model), str(tmp_path / "base")
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, **fields)).eval()
    for name, weight in tuned.named_parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.2, generator=torch.Generator().manual_seed(len(name)))
    tuned.save_pretrained(tmp_path / "tuned")
    with serving(tmp_path) as client:
        check(client, "tuned", tuned, 20)
        check(client, "base", base, 20)
        complete(client, "tuned", [vocabulary - 1], 1)


@pytest.mark.exhaustive
def test_an_adapters_own_head_is_quantized_like_its_base(tmp_path):
    model = save_decoder(tmp_path / "base", settings='engine = "cpu"\nquantization = "int8"')
    model.name_or_path = "base"
    tuned = peft.get_peft_model(model, peft.LoraConfig(modules_to_save=["lm_head"]))
    tuned.lm_head.modules_to_save.default.weight.data.neg_()
    tuned.save_pretrained(tmp_path / "tuned", save_embedding_layers=False)
    tuned.merge_and_unload().save_pretrained(shutil.copytree(tmp_path / "base", tmp_path / "merged"))
    with serving(tmp_path) as client:
        found, wanted, base = (scored(client, name, random_tokens(9), 2)[0] for name in ("tuned", "merged", "base"))
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert abs(found - base).max() > 0.1


def test_an_adapter_is_served_while_its_base_is_reloaded(tmp_path, monkeypatch):
    model = save_decoder(tmp_path / "base")
    model.name_or_path = "base"
    peft.get_peft_model(model, peft.LoraConfig(r=4)).save_pretrained(tmp_path / "tuned", save_embedding_layers=False)
    with serving(tmp_path, model_poll_seconds=0.01) as client:
        listed = []

        def observed(*args):
            listed.append([own.id for own in client.models.list()])
            return load_adapter(*args)

        monkeypatch.setattr(catalog, "load_adapter", observed)
        (tmp_path / "base" / "generation.toml").write_text('engine = "cpu"\ncontext_length = 64')
        eventually(lambda: client.models.retrieve("tuned").max_model_len == 64)
    assert listed == [["base", "tuned"]]


def test_an_adapters_own_special_token_stays_text_in_its_bases_template(tmp_path):
    model = save_decoder(tmp_path / "base")
    model.name_or_path = "base"
    peft.get_peft_model(model, peft.LoraConfig(r=4)).save_pretrained(tmp_path / "tuned", save_embedding_layers=False)
    tokenizer = save_tokenizer(tmp_path / "tuned", None)
    tokenizer.add_special_tokens({"pad_token": "<|pad|>"})
    tokenizer.save_pretrained(tmp_path / "tuned")
    options = {"messages": [{"role": "user", "content": "<|pad|>"}], "max_tokens": 1}
    with serving(tmp_path) as client:
        base, tuned = (client.chat.completions.create(model=name, **options).usage for name in ("base", "tuned"))
    assert tuned.prompt_tokens == base.prompt_tokens


def test_an_adapters_request_outlives_its_base(tmp_path):
    model = save_decoder(tmp_path / "base")
    model.name_or_path = "base"
    peft.get_peft_model(model, peft.LoraConfig(r=4)).save_pretrained(tmp_path / "tuned", save_embedding_layers=False)
    base = load_model(tmp_path / "base", Engines(), False)
    tuned, pool = load_adapter(tmp_path / "tuned", base), base.decoder.runner.engine.pool
    with tuned:
        used = pool.used_bytes
        tuned.retire()
        base.retire()
        assert pool.used_bytes == used
    assert pool.used_bytes == 0


@pytest.mark.exhaustive
def test_a_tied_matrix_may_be_saved_as_the_head(tmp_path):
    model = save_decoder(tmp_path / "model", tie_word_embeddings=True)
    edit_weights(lambda own: {key.replace("model.embed_tokens", "lm_head"): own[key] for key in own})(
        tmp_path / "model"
    )
    with serving(tmp_path) as client:
        check(client, "model", model, 20)


def test_generation_config_gives_the_defaults_and_the_end_tokens(tmp_path):
    model, prompt = save_decoder(tmp_path / "model"), random_tokens(9)
    tokens = greedy(model, prompt, 30, repetition_penalty=1.5)
    assert tokens != greedy(model, prompt, 30)
    fields = {"top_k": 1, "repetition_penalty": 1.5, "eos_token_id": [0, tokens[-1]], "num_beams": 1, "own_key": 2}
    write("generation_config.json", json.dumps(fields))(tmp_path / "model")
    decode = hf.AutoTokenizer.from_pretrained(tmp_path / "model").decode
    with serving(tmp_path) as client:
        (choice,) = client.completions.create(model="model", prompt=prompt, max_tokens=40).choices
        assert (choice.text, choice.finish_reason) == (decode(tokens[: tokens.index(tokens[-1])], True), "stop")
        plain = complete(client, "model", prompt, 30, {"repetition_penalty": 1})
        assert plain.choices[0].text == decode(greedy(model, prompt, 30), True)


def edit_config(**changes):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def edit_weights(change):
    def edit(folder):
        path = folder / "model.safetensors"
        safetensors.torch.save_file(change(safetensors.torch.load(path.read_bytes())), path)

    return edit


def write(name, content):
    return lambda folder: (folder / name).write_text(content)


def cut_short(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-8])


FAULTS = {
    "the model_type 'mamba' is not among": edit_config(model_type="mamba"),
    "the key 'auto_map' is not implemented": edit_config(auto_map={"AutoModel": "own.Model"}),
    "the key 'quantization_config' is not implemented": edit_config(quantization_config={"bits": 4}),
    "the rope_type 'longrope'": edit_config(rope_parameters={"rope_type": "longrope"}),
    "partial_rotary_factor": edit_config(rope_parameters={"partial_rotary_factor": 0.5}),
    "is_causal": edit_config(is_causal=False),
    "hidden_act": edit_config(hidden_act="relu2"),
    r"gate_proj.weight is \[64, 32\], but the config needs \[48, 32\]": edit_config(intermediate_size=48),
    "no place for the tensors.*layers.1": edit_config(num_hidden_layers=1),
    "lack the tensor lm_head.weight": edit_weights(lambda own: {key: own[key] for key in own if "head" not in key}),
    "is cut short": cut_short,
    "pickles": lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
    "Git LFS pointer": write("model.safetensors", "version https://git-lfs"),
    "tokenizer.json cannot be read": write("tokenizer.json", "{"),
    "generation_config.json: the key 'suppress_tokens'": write("generation_config.json", '{"suppress_tokens": [3]}'),
    "the key 'watermarking_config'": write("generation_config.json", '{"watermarking_config": {"bias": 2}}'),
    "the added token 'far' is 999": write("added_tokens.json", '{"far": 999}'),
    "quantisation: unknown field": write("generation.toml", 'quantisation = "int4"'),
    "cache_size needs at least": write("generation.toml", 'cache_size = "64KiB"\ncontext_length = 2000'),
    "settings go in generation.toml": write("config.toml", 'dtype = "bf16"'),
    "its base model 'gone' is not served": write(
        "adapter_config.json", '{"peft_type": "LORA", "base_model_name_or_path": "a/gone"}'
    ),
    "the key 'use_dora' is not implemented": write("adapter_config.json", '{"peft_type": "LORA", "use_dora": true}'),
}


def test_what_is_not_implemented_is_refused_by_name(tmp_path):
    save_decoder(sound := tmp_path / ".sound")
    for index, damage in enumerate(FAULTS.values()):
        damage(shutil.copytree(sound, tmp_path / str(index)))
    with serving(tmp_path) as client:
        for index, message in enumerate(FAULTS):
            with pytest.raises(openai.BadRequestError, match=message):
                complete(client, str(index), [1], 1)
        assert client.http.used_bytes() == 0
        assert client.http.metric("tensorwire_model_load_failed") == len(FAULTS)
        assert client.http.get("/readyz").status_code == 503


@pytest.mark.exhaustive
def test_logits_that_are_not_finite_fail_the_request(tmp_path):
    save_decoder(tmp_path / "model")
    edit_weights(lambda own: own | {"model.norm.weight": own["model.norm.weight"] * torch.nan})(tmp_path / "model")
    with serving(tmp_path) as client:
        for stream in (False, True):
            with pytest.raises(openai.APIError, match="not finite"):
                list(complete(client, "model", [1, 2], 3, stream=stream))


@pytest.mark.exhaustive
def test_a_model_follows_its_files(tmp_path):
    folder = tmp_path / "model"
    first = save_decoder(folder)
    with serving(tmp_path, model_poll_seconds=0.01) as client:
        edit_config(model_type="mamba")(folder)
        eventually(lambda: client.http.metric("tensorwire_model_load_failed") == 1)
        check(client, "model", first, 20)
        second = save_decoder(folder, "gpt2")
        eventually(lambda: client.http.metric("tensorwire_model_load_failed") == 0)
        check(client, "model", second, 20)
        shutil.rmtree(folder)
        eventually(lambda: client.http.used_bytes() == 0 and not client.models.list().data)


@pytest.mark.opencl
@pytest.mark.exhaustive
@pytest.mark.parametrize(("family", "settings", "most"), [("llama", 'quantization = "int4"', 10), ("qwen3", "", 11)])
def test_a_layer_decodes_one_token_in_few_launches(tmp_path, monkeypatch, family, settings, most):
    launches, execute = [], Primitive.execute

    def counted(primitive, *args):
        launches.extend([len(primitive.launches)] * ("cache.0" in primitive.operation.arguments))
        execute(primitive, *args)

    def launches_of(name):
        complete(client, name, [1], 1)
        return launches[-1]

    monkeypatch.setattr(Primitive, "execute", counted)
    for layers in (2, 3):
        save_decoder(tmp_path / str(layers), family, f'engine = "opencl"\n{settings}', num_hidden_layers=layers)
    with serving(tmp_path) as client:
        assert 0 < launches_of("3") - launches_of("2") <= most
