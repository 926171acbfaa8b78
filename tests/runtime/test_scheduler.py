"""Many requests at once."""

import asyncio
import itertools
import shutil
import threading
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import everlite
from everlite._tasks.policy import SHARED_CHUNK
from support import tiny
from support.backends import raising, watched

pytestmark = pytest.mark.filterwarnings("ignore::everlite.ContextWarning")

SAMPLED = {"temperature": 1, "seed": 7, "ignore_stop_tokens": True}
PROMPTS = [tiny.tokens(length, seed) for seed, length in enumerate([5, 40, 1, 63, 150, 64, 20, 9])]
FULL_CACHE = 128 * 2 * 2 * 2 * 16 * 4  # bytes: slots, layers, keys and values, heads, head size, float32


def alone(model, prompt, count=60):
    return model.session().generate(prompt, count, **SAMPLED).tokens


def taken(chunks):
    return [token for chunk in chunks for token in chunk.tokens]


@pytest.fixture
def small(bundle):
    with everlite.load(bundle, context=80, threads=1) as model:
        yield model


def sequences(steps):
    return [step.sequence for step in steps]


@pytest.mark.parametrize("family", ["linear", "gemma3"])
def test_a_list_of_prompts_shares_steps_and_equals_each_alone(make, family):
    model = everlite.load(make(**tiny.FAMILIES[family]).bundle, context=80, threads=1)
    results = model.generate(PROMPTS, 100, **SAMPLED)
    assert model.status().steps < 250
    assert [result.tokens for result in results] == [alone(model, prompt, 100) for prompt in PROMPTS]
    assert all(result.stats.evictions for result in results)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 30), st.integers(-1, 1)), max_size=20),
    st.integers(1, 5),
    st.integers(1, 6),
)
def test_any_interleaving_under_any_budget_equals_alone(bundle, moves, max_sessions, caches):
    with everlite.load(bundle, 80, threads=1, max_sessions=max_sessions, memory=caches * FULL_CACHE) as model:
        streams, tokens = {}, {}
        for index, count, priority in moves:
            if index not in streams:
                streams[index], tokens[index] = model.stream(PROMPTS[index], 90, priority=priority, **SAMPLED), []
            tokens[index] += taken(itertools.islice(streams[index], count))
            if not count:
                streams[index].close()
            assert model.status().cache_bytes <= caches * FULL_CACHE
        for index, got in tokens.items():
            assert got == alone(model, PROMPTS[index], len(got))


def test_threads(small):
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda prompt: taken(small.stream(prompt, 60, **SAMPLED)), PROMPTS * 3))
    status = small.status()
    assert together == [alone(small, prompt) for prompt in PROMPTS] * 3
    assert (status.running, status.waiting) == (0, 0)


def test_asyncio_beside_a_thread_with_a_task_cancelled(small):
    async def endless(started):
        async for _ in small.astream(PROMPTS[0], None, **SAMPLED):
            started.set()

    async def main():
        task = asyncio.create_task(endless(started := asyncio.Event()))
        await started.wait()
        calls = [small.agenerate(prompt, 60, **SAMPLED) for prompt in PROMPTS[:4]]
        calls += [small.session().agenerate(PROMPTS[4], 60, **SAMPLED)]
        results = await asyncio.gather(*calls, asyncio.to_thread(small.generate, PROMPTS[5], 60, **SAMPLED))
        task.cancel()
        await asyncio.wait([task])
        return [result.tokens for result in results]

    assert asyncio.run(main()) == [alone(small, prompt) for prompt in PROMPTS[:6]]
    assert small.status().running == 0


def test_a_slow_async_reader_pauses_its_answer_and_loses_nothing(small):
    async def main():
        stream = small.stream(PROMPTS[0], 300, **SAMPLED)
        chunks = [await anext(stream)]
        while small.status().running:
            await asyncio.sleep(0.001)
        assert small.status().steps < 80
        return chunks + [chunk async for chunk in stream]

    assert taken(asyncio.run(main())) == alone(small, PROMPTS[0], 300)


def test_long_prompts_take_one_bounded_chunk_between_decode_steps(model):
    model, backend = watched(model)
    steps = backend.steps
    writer = model.session().stream(PROMPTS[0], None, **SAMPLED)
    next(writer)
    del steps[:]
    readers = [model.session().stream(tiny.tokens(900, seed), 1) for seed in range(3)]
    assert len(list(itertools.islice(writer, 30))) == 30
    rows = [len(batch[0].tokens) for batch in steps]
    assert set(rows[::2]) | set(rows[1::2]) == {1, SHARED_CHUNK}
    assert all(a != b for a, b in itertools.pairwise(rows))
    assert len({step.sequence for batch in steps[:6] for step in batch}) == 1 + len(readers)  # the prompts take turns


def test_a_higher_priority_gets_more_steps_and_a_lower_one_still_some(small):
    small, backend = watched(small)
    low, high = small.session(), small.session()
    streams = [low.stream(PROMPTS[0], None, **SAMPLED), high.stream(PROMPTS[0], None, priority=1, **SAMPLED)]
    list(itertools.islice(streams[1], 60))
    slow, fast = (sum(session._sequence in sequences(steps) for steps in backend.steps) for session in (low, high))
    assert 2 * slow < fast < 6 * slow


def test_closing_takes_effect_before_the_next_step(small):
    small, backend = watched(small)
    steps = backend.steps
    sessions = small.session(), small.session()
    first, second = (session.stream(PROMPTS[0], None, **SAMPLED) for session in sessions)
    next(first)
    list(itertools.islice(second, 10))
    assert len(steps[-1]) == 2
    first.close()
    del steps[:]
    list(itertools.islice(second, 3))
    assert list(map(sequences, steps)) == [[sessions[1]._sequence]] * 3
    # It had run ahead of its reader, and keeps only what was taken.
    assert (
        sessions[0].generate(max_tokens=5).tokens == small.generate(PROMPTS[0] + alone(small, PROMPTS[0], 1), 5).tokens
    )


def test_idle_sessions_are_set_aside_and_come_back_without_a_replay(bundle, home):
    with everlite.load(bundle, context=80, memory=2 * FULL_CACHE) as model:
        expected, sessions = alone(model, PROMPTS[4]), [model.session() for _ in range(6)]
        for session in sessions:
            session.feed(PROMPTS[4][:-1])
            assert model.status().cache_bytes <= 2 * FULL_CACHE
        assert model.status().set_aside == 4
        rows = model.status().rows
        assert sessions[0].generate(PROMPTS[4][-1:], 60, **SAMPLED).tokens == expected
        assert model.status().rows == rows + 60
        assert sessions[1].fork().generate(PROMPTS[4][-1:], 60, **SAMPLED).tokens == expected
    assert list((home / "sessions").iterdir()) == []


def test_a_session_whose_file_was_cleaned_away_is_read_again(bundle, home):
    model = everlite.load(bundle, context=80, memory=1)
    (session := model.session()).feed(PROMPTS[4][:-1])
    expected = alone(model, PROMPTS[4])
    shutil.rmtree(home / "sessions")
    assert session.generate(PROMPTS[4][-1:], 60, **SAMPLED).tokens == expected


def test_work_waits_for_memory_in_a_bounded_queue(bundle):
    model = everlite.load(bundle, context=80, memory=2 * FULL_CACHE, queue=3)
    streams = [model.stream(prompt, 90, **SAMPLED) for prompt in PROMPTS[:5]]
    assert (model.status().running, model.status().waiting) == (2, 3)
    with pytest.raises(everlite.QueueFullError):
        model.stream(PROMPTS[5])
    streams.pop(0).close()
    streams.append(model.stream(PROMPTS[5], 90, **SAMPLED))
    assert [taken(stream) for stream in streams[::-1]] == [alone(model, prompt, 90) for prompt in PROMPTS[5:0:-1]]


def test_a_failure_reaches_only_the_requests_in_its_step(small):
    small, backend = watched(small)
    expected = [alone(small, prompt, 12) for prompt in PROMPTS[3:6]]
    counts = set()
    for nth in itertools.count(1):
        reached = backend.fail_at(nth, raising(everlite.Error))
        failures = 0
        streams = [small.session().stream(prompt, 12, **SAMPLED) for prompt in PROMPTS[3:6]]
        for stream, tokens in zip(streams, expected, strict=True):
            try:
                assert taken(stream) == tokens
            except everlite.Error:
                failures += 1
        assert small.status().running == 0
        assert bool(failures) == bool(reached)
        counts.add(failures)
        if not reached:
            break
    assert nth > 20 and {1, 2} <= counts


def test_a_cancelled_task_does_not_stop_the_answer_that_replaced_it(small):
    """The cancelled call's thread is held, as it reads its message, until the next answer has begun."""
    entered, release, left = threading.Event(), threading.Event(), threading.Event()

    class Slow(UserDict):  # copying a real dict's subclass would not call it
        def __getitem__(self, key):
            entered.set()
            release.wait(timeout=60)
            return super().__getitem__(key)

    async def main():
        session = small.session()
        pool = ThreadPoolExecutor(2)
        asyncio.get_running_loop().set_default_executor(pool)
        old = asyncio.create_task(session.agenerate([Slow(role="user", content="old")], 50))
        assert await asyncio.to_thread(entered.wait, timeout=60)
        old.cancel()
        await asyncio.wait([old])
        chunks = []
        async for chunk in session.astream(tiny.user("new"), 100, **SAMPLED):
            chunks.append(chunk)
            if not left.is_set():
                release.set()
                pool.shutdown()
                left.set()
        return session, chunks

    session, chunks = asyncio.run(main())
    assert len(chunks) == 100 and session.messages[0]["content"] == "new"
