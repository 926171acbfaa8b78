import math

import numpy as np
import pytest

import everlite
import everlite_export
from support import tiny
from support.reference import Reference, log_softmax

PROMPT = tiny.tokens(12)
ENDLESS = {"ignore_stop_tokens": True}
LETTERS = dict.fromkeys(range(97, 123), 30.0)


def test_greedy_follows_the_reference_across_evictions(make):
    made = make()
    result = everlite.load(made.bundle, 24, 4, 3).generate(PROMPT, 100, **ENDLESS)
    expected = Reference(made.checkpoint, made.bundle, 24, 4, 3).logits(PROMPT + result.tokens[:-1])
    assert result.tokens == expected[len(PROMPT) - 1 :].argmax(1).tolist()
    assert len(set(result.tokens)) > 20
    stats = result.stats
    assert (stats.prompt_tokens, stats.generated_tokens, stats.evictions) == (12, 100, 29)
    assert result.finish_reason == "length"


def test_streamed_text_is_the_decoded_text(model):
    for seed in range(5):
        chunks = list(model.stream(PROMPT, 80, temperature=1.5, seed=seed, **ENDLESS))
        tokens = [token for chunk in chunks for token in chunk.tokens]
        assert "".join(chunk.text for chunk in chunks) == model.tokenizer.decode(tokens)
        assert [chunk.finish_reason for chunk in chunks] == [None] * 79 + ["length"]


def test_a_seed_repeats_and_other_seeds_differ(model):
    a, b, c, d, e = (model.generate(PROMPT, 20, temperature=1, seed=s).tokens for s in (1, 1, 2, None, None))
    assert a == b != c
    assert d != e


def test_a_stop_token_ends_the_answer_even_at_the_limit(model):
    result = model.generate(PROMPT, 1, logit_bias={tiny.IM_END: 100})
    assert (result.tokens, result.text, result.finish_reason) == ([], "", "stop")
    assert model.generate(PROMPT, 3, logit_bias={tiny.IM_END: 100}, **ENDLESS).tokens == [tiny.IM_END] * 3


def test_stop_strings_cut_the_text(model):
    options = {"temperature": 1, "seed": 0, "logit_bias": LETTERS}
    text = model.generate(PROMPT, 30, **options).text
    stop = text[10:14]
    for limit in (30, 14):
        result = model.generate(PROMPT, limit, stop=["?", stop], **options)
        assert (result.text, result.finish_reason) == (text[:10], "stop")
    unfinished = model.generate(PROMPT, 13, stop=stop, **options)
    assert (unfinished.text, unfinished.finish_reason) == (text[:13], "length")


def test_logprobs_are_the_models_own(model):
    result = model.generate(PROMPT, 6, temperature=0.7, top_k=5, seed=3, logprobs=3, **ENDLESS)
    expected = log_softmax(model.session().logits(PROMPT + result.tokens[:-1])[-6:])
    for entry, token, row in zip(result.logprobs, result.tokens, expected, strict=True):
        assert (entry.token, entry.logprob) == (token, pytest.approx(row[token], abs=1e-4))
        assert list(entry.top) == np.argsort(-row)[:3].tolist()
    assert model.generate(PROMPT, 2).logprobs is None


def test_a_ban_holds_and_penalties_reach_the_sampler(model):
    first = model.generate(PROMPT, 1).tokens[0]
    assert first not in model.generate(PROMPT, 30, logit_bias={first: -math.inf}).tokens
    assert len(set(model.generate(PROMPT, 100, **ENDLESS).tokens)) < 100
    assert len(set(model.generate(PROMPT, 100, presence_penalty=50, **ENDLESS).tokens)) == 100


def test_defaults_and_stop_tokens_come_from_the_checkpoint(tmp_path, model):
    greedy = model.generate(PROMPT, 10).tokens
    checkpoint = tiny.write_checkpoint(tmp_path / "checkpoint")
    defaults = {"temperature": 2.0, "top_k": 40, "repetition_penalty": 1.0}
    tiny.write_json(checkpoint / "generation_config.json", {"do_sample": True, "eos_token_id": [greedy[5]], **defaults})
    own = everlite.load(everlite_export.export(checkpoint, tmp_path / "bundle", "float32"))
    assert (
        own.generate(PROMPT, 20, seed=1, **ENDLESS).tokens
        == model.generate(PROMPT, 20, seed=1, **defaults, **ENDLESS).tokens
    )
    assert own.generate(PROMPT, 10, temperature=0).tokens == greedy[: greedy.index(greedy[5])]


def test_a_session_continues_where_it_stopped(model):
    whole = model.generate(PROMPT, 20, **ENDLESS).tokens
    session = model.session()
    session.feed(PROMPT)
    first = session.generate(max_tokens=5, **ENDLESS).tokens
    stream = session.stream(max_tokens=None, **ENDLESS)
    second = [next(stream).tokens[0] for _ in range(5)]
    third = session.generate(max_tokens=10, **ENDLESS).tokens  # ends the stream above
    assert first + second + third == whole
    assert session.tokens == PROMPT + whole
    assert list(stream) == []


def test_no_tokens_may_be_asked_for(model):
    result = model.generate(PROMPT, 0)
    assert (result.tokens, result.finish_reason) == ([], "length")


def test_bos_is_added_once(model):
    assert model.tokenizer.encode("hi") == model.tokenizer.encode("<s>hi") == [tiny.BOS, 104, 105]
    assert model.tokenizer.encode_chat(tiny.user("hi")).count(tiny.BOS) == 1
    session = model.session()
    session.generate("hi", 0)
    session.generate("!", 0)
    assert session.tokens == [tiny.BOS, 104, 105, 33]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "the prompt is empty"),
        ([], {}, "the prompt is empty"),
        (tiny.user(""), {}, "the prompt is empty"),
        ([1, 264], {}, "token id 264 is out of range"),
        ([-1], {}, "token id -1 is out of range"),
        ([2**70], {}, "token ids must be"),
        ([1.5], {}, "token ids must be"),
        ([[1, 2], [[3]]], {}, "token ids must be"),
        (None, {}, "token ids must be"),
        (b"bytes", {}, "token ids must be"),
        ("\ud800", {}, "not valid Unicode"),
        ([{"content": "no role"}], {}, "message 0 must look like"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "must be text"),
        ("a", {"max_tokens": -1}, "max_tokens must be"),
        ("a", {"temperature": -1}, "temperature must be"),
        ("a", {"temperature": math.nan}, "temperature must be"),
        ("a", {"top_p": 1.5}, "top_p must be"),
        ("a", {"top_k": 1.5}, "top_k must be"),
        ("a", {"seed": "x"}, "seed must be"),
        ("a", {"stop": [""]}, "each stop string"),
        ("a", {"logit_bias": {999: 1}}, "token id 999"),
        ("a", {"logit_bias": dict.fromkeys(range(264), -math.inf)}, "no token has a finite score"),
        ("a", {"temprature": 1}, "no option 'temprature'"),
        ("a", {"draft": "guess"}, "draft must be"),
    ],
)
def test_bad_requests_get_one_line(model, prompt, options, message):
    with pytest.raises(everlite.Error, match=message) as caught:
        model.generate(prompt, **options)
    assert "\n" not in str(caught.value)


def test_a_closed_model_refuses(bundle):
    with everlite.load(bundle) as model:
        stream = model.stream(PROMPT, **ENDLESS)
        next(stream)
    for use in (lambda: list(stream), lambda: model.generate(PROMPT)):
        with pytest.raises(everlite.Error, match="closed"):
            use()
