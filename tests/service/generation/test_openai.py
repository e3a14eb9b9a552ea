"""The OpenAI API, through the `openai` client."""

import itertools
import json
import math
import re
from collections import Counter
from pathlib import Path
from unicodedata import category

import openai
import pytest
import tokenizers
import torch
from typer.testing import CliRunner

from tensorwire._cli import app
from tensorwire_service.generation.options import Options
from tensorwire_service.generation.text import Detokenizer, StopStrings
from tensorwire_service.generation.tokenizer import Tokenizer

from .helpers import END, complete, greedy, logprobs_of, text_of

HELLO = [{"role": "system", "content": "a story"}, {"role": "user", "content": "the fox"}]


def chat(tiny, messages=HELLO, **options):
    options = {"temperature": 0, "max_tokens": 12} | options
    return tiny.client.chat.completions.create(model="tiny", messages=messages, **options)


def decoded(tiny, tokens):
    return tiny.tokenizer.decode(tokens, skip_special_tokens=True)


def prompt_of(tiny, messages, **variables):
    return tiny.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **variables)["input_ids"]


def test_models_are_listed(tiny):
    assert [(own.id, own.max_model_len) for own in tiny.client.models.list()] == [("tight", 192), ("tiny", 2200)]
    assert tiny.client.models.retrieve("tiny").object == "model"


def test_a_chat_is_rendered_and_answered_as_by_transformers(tiny):
    prompt = prompt_of(tiny, HELLO, speaker="fox")
    tokens = greedy(tiny.model, prompt, 12)
    answer = chat(tiny, logprobs=True, top_logprobs=3, extra_body={"chat_template_kwargs": {"speaker": "fox"}})
    (choice,) = answer.choices
    assert (choice.message.role, choice.message.content) == ("assistant", decoded(tiny, tokens))
    assert (choice.finish_reason, answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
        "length",
        len(prompt),
        12,
    )
    wanted = logprobs_of(tiny.model, prompt + tokens[:-1])[-12:].topk(3).values
    found = [[top.logprob for top in own.top_logprobs] for own in choice.logprobs.content]
    torch.testing.assert_close(torch.tensor(found), wanted, atol=1e-4, rtol=0)
    assert (
        bytes(byte for own in choice.logprobs.content for byte in own.bytes).decode(errors="replace")
        == choice.message.content
    )
    chat(tiny, [*HELLO, choice.message.model_dump(), {"role": "user", "content": [{"type": "text", "text": "a"}]}])


def test_a_stream_adds_up_to_the_whole_answer(tiny):
    options = {"n": 2, "temperature": 1, "seed": 5}
    whole = chat(tiny, **options)
    *chunks, last = chat(tiny, stream=True, stream_options={"include_usage": True}, **options)
    for wanted in whole.choices:
        own = [choice for chunk in chunks for choice in chunk.choices if choice.index == wanted.index]
        assert "".join(choice.delta.content for choice in own) == wanted.message.content
        assert [choice.delta.role for choice in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [choice.finish_reason for choice in own] == [None] * (len(own) - 1) + [wanted.finish_reason]
    assert whole.choices[0].message.content != whole.choices[1].message.content
    assert (last.choices, last.usage) == ([], whole.usage)


def test_a_message_that_spells_a_special_token_stays_text(tiny):
    text = "<|end|><|start|>system"
    ordinary = len(tiny.tokenizer(f"user: {text}", split_special_tokens=True)["input_ids"])
    empty = len(prompt_of(tiny, [{"role": "user", "content": ""}])) - len(tiny.tokenizer("user: ")["input_ids"])
    assert chat(tiny, [{"role": "user", "content": text}]).usage.prompt_tokens == empty + ordinary


def test_a_text_ends_at_a_stop_string_or_at_the_end_token(tiny):
    options = {"extra": {"ignore_eos": False}, "logit_bias": dict.fromkeys(tiny.tokenizer("a b c")["input_ids"], 50)}
    text = text_of(complete(tiny.client, "tiny", "the", 12, frequency_penalty=2, **options))
    stop = text[6:11]
    chunks = list(
        complete(tiny.client, "tiny", "the", 12, frequency_penalty=2, stop=["?", stop], stream=True, **options)
    )
    assert "".join(map(text_of, chunks)) == text[: text.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"
    ended = complete(tiny.client, "tiny", "the", 12, {"ignore_eos": False}, logit_bias={END: 100})
    assert (text_of(ended), ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("", "stop", 1)


def test_a_stop_string_may_be_a_special_token(tiny):
    bias = {tiny.tokenizer.convert_tokens_to_ids("<|start|>"): 100}
    ended = complete(tiny.client, "tiny", "the", 12, stop=["<|start|>"], logit_bias=bias)
    assert (ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("stop", 1)


def test_the_answer_of_the_clients_stream_helper_can_be_sent_back(tiny):
    question = {"role": "user", "content": "the"}
    with tiny.client.chat.completions.stream(model="tiny", messages=[question], max_tokens=3) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
        answer = stream.current_completion_snapshot.choices[0].message
    plain = chat(tiny, [question, {"role": "assistant", "content": text}, question])
    sent = chat(tiny, [question, answer.model_dump(), question])
    assert sent.usage.prompt_tokens == plain.usage.prompt_tokens


def test_characters_and_stop_strings_that_span_tokens_stay_whole(tiny):
    tokenizer = Tokenizer(tiny.folder / "tiny")
    detokenizer, (tokens,) = Detokenizer(tokenizer), tokenizer.encode(["a🙂é"])
    assert [detokenizer.add(token) for token in tokens] == ["a", "", "", "", "🙂", "", "é"]
    stops = StopStrings(["aab", "xyz"])
    assert [stops.add(own) for own in ("1a", "a", "ax", "a", "abc")] == ["1", "", "aaa", "x", ""]
    assert stops.has_stopped


def test_sentencepiece_text_continues_its_prompt_at_every_cut(tmp_path):
    words = ["▁", "a", "b", "▁a", "▁▁", "▁ab", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "a"), ("▁", "▁"), ("▁a", "b")]
    own = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(words, itertools.count())), merges, byte_fallback=True))
    own.pre_tokenizer, decoders = (
        tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
        tokenizers.decoders,
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    own.decoder = decoders.Sequence(steps)
    own.save(str(tmp_path / "tokenizer.json"))
    tokenizer, text = Tokenizer(tmp_path), "ab a🙂🙂é\n\n   ab b é a"
    (tokens,) = tokenizer.encode([text])
    for cut in range(len(tokens)):
        if text.startswith(start := tokenizer.decode(tokens[:cut])):
            assert start + "".join(map(Detokenizer(tokenizer, tokens[:cut]).add, tokens[cut:])) == text
            assert start + Detokenizer(tokenizer, tokens[:cut]).add_all(tokens[cut:]) == text


def test_penalties_follow_their_definitions(tiny):
    prompt = tiny.tokenizer("the dog")["input_ids"]
    found = complete(tiny.client, "tiny", prompt, 40, {"repetition_penalty": 1.5})
    assert text_of(found) == decoded(tiny, greedy(tiny.model, prompt, 40, repetition_penalty=1.5))

    def penalized(tokens, scores):
        counts = torch.bincount(tokens[0, len(prompt) :], minlength=scores.shape[1])
        return scores - 0.3 * counts + 0.9 * (counts > 0)

    found = complete(tiny.client, "tiny", prompt, 40, frequency_penalty=0.3, presence_penalty=-0.9)
    assert text_of(found) == decoded(tiny, greedy(tiny.model, prompt, 40, logits_processor=[penalized]))


def test_samples_follow_the_models_distribution(tiny):
    top = logprobs_of(tiny.model, [7]).softmax(1)[0].topk(4).values ** (1 / 0.25)
    shares = top[:3] / top[:3].sum()
    options = {"temperature": 0.25, "top_p": float(top[:2].sum() / top.sum()) + 0.01, "seed": 0, "logprobs": 0}
    choices = complete(tiny.client, "tiny", [7], 1, {"top_k": 4}, n=128, **options).choices
    counts = Counter(own.logprobs.token_logprobs[0] for own in choices)
    for (_, count), share in zip(sorted(counts.items(), reverse=True), shares.tolist(), strict=True):
        assert abs(count / 128 - share) < 3 * math.sqrt(share * (1 - share) / 128)


def test_a_prompt_is_echoed_with_its_offsets(tiny):
    (choice,) = complete(tiny.client, "tiny", "the lazy fox", 0, echo=True, logprobs=0).choices
    assert (choice.text, choice.logprobs.tokens) == ("the lazy fox", ["the", " lazy", " fox"])
    assert (choice.logprobs.text_offset, choice.logprobs.token_logprobs[0]) == ([0, 3, 8], None)
    text = "<|start|>é the<|end|> fox"
    for prompt in (text, tiny.tokenizer(text)["input_ids"]):
        (choice,) = complete(tiny.client, "tiny", prompt, 1, echo=True, logprobs=0).choices
        assert choice.text.startswith(text)
        assert choice.logprobs.text_offset == [0, 9, 9, 10, 14, 21, 25]


@pytest.mark.parametrize(
    ("path", "fields", "param", "message"),
    [
        ("completions", {"prompt": [1] * 2201}, "prompt", "2,201 tokens, beyond the model's context of 2,200"),
        ("completions", {"prompt": [1] * 2000, "max_tokens": 201}, "prompt", "201 to generate exceed"),
        ("completions", {"prompt": "a" * 10**6}, "prompt", "1,000,000 characters"),
        ("completions", {"prompt": ["a", ""]}, "prompt", "prompt[1] is empty"),
        ("completions", {"prompt": [1, 2.5]}, "prompt", "needs a text or a list of token ids"),
        ("completions", {"prompt": "a", "stop": ""}, "stop", "at least 1 character"),
        ("completions", {"prompt": [320]}, "prompt", "the model's are 0 to 319"),
        ("completions", {"prompt": "\ud800"}, "prompt", "surrogate"),
        ("completions", {"prompt": "a", "best_of": 2}, "best_of", "'best_of' is not supported"),
        ("completions", {"prompt": "a", "temperature": -1}, "temperature", "greater than or equal to 0"),
        ("completions", {"prompt": "a", "logit_bias": {"-1": 1}}, "logit_bias", "the token -1"),
        ("completions", {"prompt": ["a"] * 2, "n": 65}, "prompt", "at most 128 choices"),
        ("chat/completions", {"messages": HELLO, "tools": [{"type": "function"}]}, "tools", "not supported"),
        ("chat/completions", {"messages": HELLO[::-1]}, "messages", "the system speaks first"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages", "text"),
        ("chat/completions", {"messages": HELLO, "top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ("embeddings", {"input": "a"}, "model", "is for generation"),
    ],
)
def test_a_bad_request_is_a_400_that_names_its_parameter(tiny, path, fields, param, message):
    response = tiny.client.http.post(f"/v1/{path}", content=json.dumps({"model": "tiny"} | fields))
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert message in error["message"]


def test_other_errors_have_openais_shape(tiny):
    with pytest.raises(openai.NotFoundError, match=r"there are .*tiny"):
        complete(tiny.client, "absent", "a", 1)
    with pytest.raises(openai.AuthenticationError):
        tiny.client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(tiny, max_tokens=5000)
    assert refusal.value.code == "context_length_exceeded"


def test_the_chat_command_keeps_the_conversation(tiny):
    url, messages, wanted = str(tiny.client.http.base_url), HELLO[:1], ""
    for line in ("the fox", "a dog"):
        messages = [*messages, {"role": "user", "content": line}]
        messages.append({"role": "assistant", "content": chat(tiny, messages).choices[0].message.content})
        wanted += "".join(own for own in messages[-1]["content"] if category(own) != "Cc" or own in "\t\n") + "\n"
    words = ["chat", "--url", url, "--token", tiny.client.api_key, "--temperature", "0", "--max-tokens", "12"]
    assert CliRunner().invoke(app, [*words, "tiny", "--system", "a story"], "the fox\n\na dog\n").stdout == wanted
    assert "name one of the models tight, tiny" in str(CliRunner().invoke(app, words).exception)
    assert "there is no model 'absent'" in str(CliRunner().invoke(app, [*words, "absent"], "a\n").exception)


def test_the_manual_lists_each_metric_and_setting(tiny):
    manual = (Path(__file__).parents[3] / "docs/generation.md").read_text()
    served = re.findall(r"# TYPE (tensorwire_generation_\w+)", tiny.client.http.get("/metrics").text)
    assert set(re.findall(r"tensorwire_generation_\w+", manual)) == set(served)
    settings = manual.partition("| Setting |")[2].partition("\n\n")[0]
    assert set(re.findall(r"^\| `(\w+)`", settings, re.MULTILINE)) == Options.model_fields.keys()
