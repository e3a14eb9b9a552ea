"""Batching, the cache and seeds change no sequence's tokens."""

import json
import random
from concurrent.futures import Future
from unittest.mock import Mock

import openai
import pytest

from tensorwire_engine.compiler.primitive import Primitive
from tensorwire_engine.core.errors import OutOfMemory
from tensorwire_engine.runtime.job import Answer
from tensorwire_service.generation.loop import Loop
from tensorwire_service.generation.options import Options
from tensorwire_service.generation.pages import PAGE_TOKENS, Pages
from tensorwire_service.generation.scheduler import BatchLimits, Scheduler
from tensorwire_service.generation.sequence import Sampling, Sequence

from ..helpers import eventually
from .helpers import at_once, complete, greedy, random_tokens, save_decoder, serving, text_of


def metric(client, name):
    return client.http.metric(f"tensorwire_generation_{name}")


def wanted_text(tiny, prompt, count):
    return tiny.tokenizer.decode(greedy(tiny.model, prompt, count), skip_special_tokens=True)


def test_sequences_that_outgrow_the_cache_wait_or_are_recomputed(tiny):
    client, prompts = tiny.client, [[*random_tokens(length, length), 100] for length in (1, 9, 14, 20, 31, 40)]
    steps, preemptions = metric(client, "steps_total"), metric(client, "preemptions_total")
    choices = complete(client, "tight", prompts, 48).choices
    assert [own.text for own in choices] == [wanted_text(tiny, prompt, 48) for prompt in prompts]
    assert metric(client, "preemptions_total") > preemptions
    assert metric(client, "steps_total") - steps < 6 * 48 * 0.7
    eventually(lambda: metric(client, "cache_used_tokens") == 0)


def test_a_prefix_is_reused_only_for_the_same_user(tiny):
    prompt, alice = [*random_tokens(40, 1), 100], tiny.client.with_options(api_key="token-of-alice")

    def cached(client, tokens, **options):
        completion = complete(client, "tight", tokens, 4, **options)
        assert text_of(completion) == wanted_text(tiny, tokens, 4)
        return completion.usage.prompt_tokens_details.cached_tokens

    assert [cached(alice, own) for own in (prompt, prompt, [*prompt[:20], 100], prompt[16:])] == [0, 32, 16, 0]
    assert cached(alice, prompt, user="another") == 0
    assert cached(tiny.client.with_options(api_key="token-of-bob"), prompt) == 0


def test_the_choices_of_one_prompt_compute_it_once(tiny):
    before = metric(tiny.client, "reused_tokens_total")
    complete(tiny.client, "tight", random_tokens(33, 2), 1, n=4)
    assert metric(tiny.client, "reused_tokens_total") - before == 3 * 32


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_pages(tiny, stream):
    client, before = tiny.client, metric(tiny.client, "tokens_total")
    body = json.dumps({"model": "tiny", "prompt": "a", "max_tokens": 2000, "ignore_eos": True, "stream": stream})
    with client.http.start("POST", "/v1/completions", {"Content-Length": len(body)}, body.encode()):
        eventually(lambda: metric(client, "tokens_total") > before)
    eventually(lambda: metric(client, "running_sequences") == metric(client, "cache_used_tokens") == 0)
    assert metric(client, "tokens_total") - before < 1500


@pytest.mark.parametrize("engine", ["cpu", pytest.param("opencl", marks=[pytest.mark.opencl, pytest.mark.exhaustive])])
def test_a_seeded_request_has_the_same_bits_whatever_its_neighbours(tmp_path, engine):
    """Among others, it has another row of a fuller batch, and may be preempted."""
    settings = f'engine = "{engine}"\ndtype = "bf16"\ncache_size = "16KiB"\nmax_batch_size = 4'
    save_decoder(tmp_path / "model", settings=settings)
    prompts = [random_tokens(length) for length in (9, 14, 12, 15)]
    with serving(tmp_path) as client:

        def run(prompts, seed=1):
            choices = complete(client, "model", prompts, 24, temperature=1, seed=seed, logprobs=0).choices
            return [(own.text, own.logprobs.token_logprobs) for own in choices]

        together, unseeded = at_once(run, [prompts, prompts[:1]], [1, None])
        assert metric(client, "preemptions_total") > 0
        assert run(prompts[::-3]) == together[::-3]
        assert run(prompts[2:3]) == together[2:3]
        assert unseeded != together[:1]


def test_the_loop_recovers_from_a_step_that_fails_on_the_device(tiny, monkeypatch):
    prompt, execute = [*random_tokens(40, 3), 100], Primitive.execute

    def fail_while_appending(primitive, queue, buffers, halt, known=(), launches=None):
        execute(primitive, queue, buffers, halt, known, range(len(primitive.launches) // 2))
        raise OutOfMemory("the driver has none left")

    complete(tiny.client, "tight", prompt, 2)
    with monkeypatch.context() as patch, pytest.raises(openai.APIStatusError, match="none left"):
        patch.setattr(Primitive, "execute", fail_while_appending)
        complete(tiny.client, "tight", [1, 2], 9)
    assert text_of(complete(tiny.client, "tight", prompt, 4)) == wanted_text(tiny, prompt, 4)


def test_a_round_that_fails_at_once_does_not_lengthen_the_next_ones():
    decoder, answer = Mock(page_count=100), Future()
    decoder.start.return_value = answer
    loop = Loop(decoder, Options())
    loop.scheduler.add(Sequence([1, 2], Sampling(50), print))
    batches = loop._schedule(None)
    loop._start(batches)
    answer.set_result(Answer(error=OutOfMemory("the driver has none left")))
    assert len(loop._schedule(batches[-1])) == 1


def test_penalties_hold_among_others_and_through_preemption(tiny):
    prompts = [[*random_tokens(length, length), 100] for length in (3, 20, 31, 40)]
    preemptions, options = metric(tiny.client, "preemptions_total"), {"repetition_penalty": 1.3}
    choices = complete(tiny.client, "tight", prompts, 40, options, logit_bias={100: 4}).choices
    for choice, prompt in zip(choices, prompts, strict=True):
        tokens = greedy(tiny.model, prompt, 40, sequence_bias=[[[100], 4.0]], **options)
        assert choice.text == tiny.tokenizer.decode(tokens, skip_special_tokens=True)
    assert metric(tiny.client, "preemptions_total") > preemptions


def test_a_step_with_penalties_need_not_wait_for_the_one_before():
    scheduler = Scheduler(Pages(100), BatchLimits(4, 512, 4))
    scheduler.add(Sequence([1, 2], Sampling(5, frequency_penalty=1), print))
    assert scheduler.next_batch(scheduler.next_batch(None)).is_chained


def test_owners_take_turns():
    scheduler = Scheduler(Pages(100), BatchLimits(4, 512, 4))
    for owner in "aaaaaabb":
        scheduler.add(Sequence([1, 2], Sampling(5), print, owner))
    assert sorted(own.owner for own in scheduler.next_batch(None).sequences) == list("aabb")


@pytest.mark.parametrize("seed", range(20))
def test_every_step_finds_its_own_tokens_in_its_pages(seed):
    """The scheduler runs a step ahead against a model of the cache, while sequences come, leave and are preempted."""
    numbers, pages = random.Random(seed), Pages(10)
    scheduler, cache, under_way = Scheduler(pages, BatchLimits(5, 32, 2)), {}, None
    stem = [numbers.randrange(9) for _ in range(70)]
    samplings = (Sampling(numbers.randint(1, 80), is_repeatable=numbers.random() < 0.3) for _ in range(12))
    sequences = [Sequence(stem[: numbers.randint(1, 70)], own, print, numbers.choice("ab")) for own in samplings]
    arriving, left = list(sequences), set()
    while arriving or scheduler.running or scheduler.waiting_count or under_way:
        if arriving and numbers.random() < 0.2:
            scheduler.add(arriving.pop())
        if numbers.random() < 0.01:
            left.add(leaving := numbers.choice(sequences))
            leaving.cancel()
        batch = scheduler.next_batch(under_way)
        for chunk in under_way.chunks if under_way else ():
            sequence = chunk.sequence
            if chunk.stop == len(sequence.tokens):
                sequence.tokens.append(numbers.randrange(9))
                sequence.awaited -= 1
                sequence.is_over |= sequence.is_at_limit and not sequence.awaited
            if sequence.pages:
                scheduler.publish(chunk)
        for sequence, start, stop, own, _ in batch.chunks if batch else ():
            slots = [(own[at // PAGE_TOKENS], at % PAGE_TOKENS) for at in range(stop)]
            contents = [(sequence.owner, sequence.tokens[: at + 1]) for at in range(stop)]
            cache.update(zip(slots[start:], contents[start:], strict=True))
            assert [cache[slot] for slot in slots] == contents
        under_way = batch
    assert all(len(own.tokens) == own.prompt_length + own.sampling.max_tokens for own in {*sequences} - left)
    assert pages.available == pages.count
