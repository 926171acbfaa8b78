"""Verification: whatever is drafted, the answer is that of plain decoding."""

import itertools
from array import array

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import everlite
from everlite._speculative import costs
from everlite._speculative.ngram import continuation
from everlite._speculative.planner import Choice
from support import tiny
from support.backends import watched
from support.commands import everlite as command
from support.commands import refused
from support.reference import log_softmax

pytestmark = pytest.mark.filterwarnings("ignore::everlite.ContextWarning")

PROMPT = tiny.tokens(20)
VARIED = {"repetition_penalty": 1.5, "ignore_stop_tokens": True}


class Scripted:
    """Knows the texts. Where `wrong(position)` it guesses another token, and with `tree` the right one beside it."""

    def __init__(self, texts, wrong=lambda at: False, tree=False, free=True):
        self.texts, self.wrong, self.tree, self.free, self.calls = texts, wrong, tree, free, 0

    def guess(self, steps, depths):
        self.calls += 1
        return [self.one(list(step.sequence.tokens), depth) for step, depth in zip(steps, depths, strict=True)]

    def one(self, tokens, depth):
        text = next(text for text in self.texts if text[: len(tokens)] == tokens)
        guesses, path = {}, ()
        for at, token in list(enumerate(text))[len(tokens) : len(tokens) + depth]:
            other = (*path, (token + 1) % 256)
            if self.wrong(at):
                guesses[other] = 0.97
            path = other if self.wrong(at) and not self.tree else (*path, token)
            guesses[path] = 0.96
        return guesses


def script(*texts, always=True, **options):
    return Choice([Scripted(texts, **options)], always)


def both(model, count, options, prompt=PROMPT, **guessing):
    """The plain answer and the drafted one, which must be the same, also in what they leave in their sessions."""
    sessions = model.session(), model.session()
    longer = model.session().generate(
        prompt, count + 16, draft="off", **options | {"ignore_stop_tokens": True, "stop": None}
    )
    plain = sessions[0].generate(prompt, count, draft="off", **options)
    scripted = script(prompt + (plain if "json_schema" in options else longer).tokens, **guessing)
    drafted = sessions[1].generate(prompt, count, draft=scripted, **options)
    assert (drafted.tokens, drafted.text, drafted.finish_reason) == (plain.tokens, plain.text, plain.finish_reason)
    assert drafted.stats.evictions == plain.stats.evictions
    np.testing.assert_allclose(*(session.logits([5, 6]) for session in sessions), atol=2e-4)
    return drafted


@pytest.fixture
def small(bundle):
    with everlite.load(bundle, context=48, drop=5, threads=1) as model:
        yield model


@pytest.mark.parametrize("tree", [False, True])
@pytest.mark.parametrize("family", ["linear", "gemma3"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 3, "frequency_penalty": 0.5, "logprobs": 2}])
def test_chains_and_trees_equal_plain_decoding_across_evictions(make, family, tree, sampling):
    model = everlite.load(make(**tiny.FAMILIES[family]).bundle, context=48, drop=9, threads=1)
    result = both(model, 150, VARIED | sampling, wrong=lambda at: at % 7 == 0, tree=tree)
    assert 75 < result.stats.accepted < result.stats.drafted
    assert result.stats.evictions > 10 and len(set(result.tokens)) > 20


@settings(max_examples=20)
@given(st.integers(0, 5), st.integers(1, 12), st.integers(1, 30), st.sets(st.integers(0, 80)), st.booleans())
def test_any_pattern_of_wrong_guesses(bundle, keep, drop, length, wrong, tree):
    with everlite.load(bundle, 32, keep, drop, threads=1) as model:
        both(model, 50, VARIED, tiny.tokens(length), wrong=wrong.__contains__, tree=tree)


def test_a_tree_is_followed_down_its_second_branch(small):
    chain, tree = (both(small, 25, VARIED, wrong=lambda at: True, tree=tree).stats for tree in (False, True))
    assert chain.accepted == 0 and tree.accepted > 10


def test_sampling_keeps_the_distribution(model):
    """The second token's, with its likeliest value always drafted. Seeds differ, so this does not lean on equality."""
    first = model.generate(PROMPT, 1).tokens
    session = model.session()
    chances = np.exp(log_softmax(session.logits(PROMPT + first)[-1]))
    top = np.argsort(-chances)[:4]
    expected = chances[top] / chances[top].sum()
    scripted = script([*PROMPT, *first, int(top[0]), 0])
    counts, accepted = dict.fromkeys(top.tolist(), 0), 0
    for seed in itertools.count():
        session.rewind(len(session.tokens) - len(PROMPT))
        with session.stream([], 3, temperature=1, top_k=4, seed=seed, draft=scripted, ignore_stop_tokens=True) as s:
            if next(s).tokens == first:
                counts[next(s).tokens[0]] += 1
                accepted += s._task.drafting.accepted
        if sum(counts.values()) == 400:
            break
    assert accepted == counts[top[0]] > 0
    assert ((np.array([*counts.values()]) - 400 * expected) ** 2 / (400 * expected)).sum() < 16.3  # p = 0.001


@pytest.mark.parametrize("limit", [8, 9, 10, 40])
def test_a_stop_token_inside_an_accepted_block_and_beside_the_limit(make, limit):
    options = {"repetition_penalty": 1.5}
    tokens = everlite.load(make().bundle).generate(PROMPT, 9, **VARIED).tokens
    assert tokens[8] not in tokens[:8]
    result = both(everlite.load(make(eos_token_id=tokens[8]).bundle, threads=1), limit, options)
    assert (len(result.tokens), result.finish_reason) == (8, "length" if limit == 8 else "stop")
    assert result.stats.accepted >= 5


def test_an_always_wrong_drafter_and_a_perfect_one_keep_the_limit(small):
    wrong = both(small, 16, VARIED, wrong=lambda at: True)
    assert (len(wrong.tokens), wrong.stats.accepted) == (16, 0) and wrong.stats.drafted > 16
    assert len(both(small, 1, VARIED).tokens) == 1


def test_a_wholly_rejected_block_just_after_an_eviction(small):
    small, backend = watched(small)
    seen = []

    def watch(steps):
        seen.extend(s for s in steps if s.parents and s.sequence.progress.evicted_at == s.sequence.progress.length)

    backend.after_call = watch
    result = both(small, 63, VARIED, wrong=lambda at: at >= 49 and (at - 49) % 5 == 0)
    assert len(seen) == result.stats.evictions > 4 and result.stats.accepted


def test_stop_strings_and_schemas(small):
    letters = VARIED | {"logit_bias": dict.fromkeys(range(97, 123), 30.0)}
    text = small.generate(PROMPT, 30, **letters).text
    result = both(small, 30, letters | {"stop": text[11:14]})
    assert result.text == text[: text.index(text[11:14])] and result.stats.accepted
    schema = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 20}}, "required": ["name"]}
    result = both(small, 80, {"json_schema": schema | {"additionalProperties": False}}, wrong=lambda at: at % 5 == 0)
    assert result.text.startswith('{"name": "') and 0 < result.stats.accepted < result.stats.drafted


def test_sessions_draft_in_one_step_beside_one_that_does_not(small):
    small, backend = watched(small)
    prompts = [tiny.tokens(length, length) for length in (9, 14, 30)]
    plain = [small.generate(prompt, 70, draft="off", **VARIED).tokens for prompt in prompts]
    scripted = script(*map(list.__add__, prompts, plain), wrong=lambda at: at % 6 == 0, tree=True)
    choices = [scripted, "off", scripted]
    streams = [small.session().stream(p, 70, draft=d, **VARIED) for p, d in zip(prompts, choices, strict=True)]
    assert [[token for chunk in stream for token in chunk.tokens] for stream in streams] == plain
    assert [0, 3, 3] in [sorted(len(step.parents) for step in steps) for steps in backend.steps]


def test_a_session_keeps_only_what_was_taken_and_can_be_saved(small, tmp_path):
    plain = small.generate(PROMPT, 90, draft="off", **VARIED).tokens
    scripted = script(PROMPT + plain)
    session = small.session()
    assert len(list(itertools.islice(session.stream(PROMPT, 90, draft=scripted, **VARIED), 41))) == 41
    session.save(tmp_path / "saved")
    rest = small.restore(tmp_path / "saved").generate([], 49, draft=scripted, **VARIED)
    assert rest.tokens == plain[41:] and rest.stats.accepted


def test_a_prefix_left_by_a_drafted_answer_is_reused(model):
    plain = model.session().generate(PROMPT[::-1], 40, draft="off", **VARIED).tokens
    scripted = script(PROMPT[::-1] + plain, wrong=lambda at: at % 3 == 0)
    model.generate(PROMPT[::-1], 20, draft=scripted, **VARIED)
    rest = model.generate(PROMPT[::-1] + plain[:20], 20, draft=scripted, **VARIED)
    assert rest.tokens == plain[20:] and rest.stats.cached_tokens == 39


def test_a_full_context_still_raises_at_the_same_token(bundle):
    model = everlite.load(bundle, context=32, on_full="error", threads=1)
    scripted = script(PROMPT + everlite.load(bundle).generate(PROMPT, 40, **VARIED).tokens)
    sessions = model.session(), model.session()
    for draft, session in zip(["off", scripted], sessions, strict=True):
        with pytest.raises(everlite.ContextFullError):
            session.generate(PROMPT, 40, draft=draft, **VARIED)
    assert sessions[0].tokens == sessions[1].tokens


def test_auto_backs_off_from_a_useless_source_and_returns_when_it_helps(model):
    options = VARIED | {"seed": 0}  # with a seed, no clock has a say
    text = PROMPT + model.generate(PROMPT, 600, draft="off", **options).tokens
    scripted = script(text, always=False, free=False, wrong=lambda at: True)
    assert model.generate(PROMPT, 600, draft=scripted, **options).stats.drafted < 100
    assert scripted.sources[0].calls < 50
    scripted = script(text, always=False, free=False, wrong=lambda at: at < 100)
    assert model.generate(PROMPT, 600, draft=scripted, **options).stats.accepted > 200


@pytest.mark.parametrize(("row_cost", "drafts"), [(0.02, True), (1.0, False)])
def test_auto_follows_the_measured_cost_of_rows(bundle, monkeypatch, row_cost, drafts):
    model, backend = watched(everlite.load(bundle, threads=1))
    now = [0.0]
    scripted = script(
        PROMPT + model.generate(PROMPT, 300, draft="off", **VARIED).tokens,
        always=False,
        wrong=lambda at: at % 3 == 0,
    )

    def slowly(steps):
        now[0] += 1 + row_cost * max(0, steps[0].padded - 1)

    backend.after_call = slowly
    monkeypatch.setattr(costs, "clock", lambda: now[0])
    model.generate(PROMPT, 300, draft=scripted, **VARIED)
    accepted = model.generate(PROMPT, 300, draft=scripted, **VARIED).stats.accepted
    assert accepted > 120 if drafts else accepted < 30


@given(st.lists(st.sampled_from([0, 1, 256, 65536, 257]), min_size=1, max_size=40))
def test_lookup_follows_an_earlier_match_of_whole_tokens(tokens):
    follows = {tokens[i + 2] for i in range(len(tokens) - 2) if tokens[i : i + 2] == tokens[-2:]}
    guesses = continuation(array("i", tokens), 3)
    assert len(guesses) == 3 * bool(follows) and all(path[0] in follows for path in guesses)


@pytest.mark.parametrize("draft", ["ngram", "auto"])
def test_lookup_drafts_a_loop(small, draft):
    options = {"logit_bias": dict.fromkeys([97, 98, 99], 30.0), "seed": 0}
    plain, drafted = (small.session().generate(PROMPT, 120, draft=d, **options) for d in ("off", draft))
    assert drafted.tokens == plain.tokens and drafted.stats.accepted > 20 and plain.stats.drafted == 0


@pytest.mark.parametrize("context", [24, 48, 200])
def test_a_smaller_model_drafts(make, small, context):
    other = everlite.load(make("int8").bundle, context, threads=1)
    for prompt in (PROMPT, tiny.tokens(300)):
        sessions = small.session(), small.session()
        for back in (0, 30):
            plain, drafted = (
                s.generate(prompt, 150, draft=d, ignore_stop_tokens=True)
                for s, d in zip(sessions, ("off", other), strict=True)
            )
            assert drafted.tokens == plain.tokens and 10 < drafted.stats.accepted < drafted.stats.drafted
            for session in sessions:
                session.rewind(back)


def test_unusable_drafts_are_refused(make, model, tmp_path):
    import everlite_export

    checkpoint, tokenizer = tiny.write_checkpoint(tmp_path / "other"), tiny.tokenizer_json()
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    tiny.write_json(checkpoint / "tokenizer.json", tokenizer)
    (closed := everlite.load(make().bundle)).close()
    other = everlite.load(everlite_export.export(checkpoint))
    for draft, saying in [(other, "another tokenizer"), (closed, "closed"), ("dflash", "--drafter"), ([], "must be")]:
        with pytest.raises(everlite.Error, match=saying):
            model.generate("a", draft=draft)


@pytest.mark.slow
def test_the_command_takes_a_draft(make, bundle):
    words = "run", bundle, "--raw", "abcabcabc", "-n", 40, "--ignore-stop-tokens"
    plain, drafted = command(*words, "--draft", "off"), command(*words, "--draft", make("int8").bundle)
    assert plain.stdout == drafted.stdout and "accepted" in drafted.stderr and "accepted" not in plain.stderr
    refused(*words, "--draft", "ngrams", saying="--draft must be")
