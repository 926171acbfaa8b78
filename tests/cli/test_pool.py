"""When installed models are loaded and unloaded. The models are real; the test decides when a load may end."""

import asyncio
import math
import shutil
import threading

import pytest

import everlite
from everlite_cli.server import pool
from everlite_cli.server.errors import ApiError

pytestmark = pytest.mark.slow

SIZE = 100
CACHE = 10


class Bench:
    def __init__(self, bundle, room=9, idle_seconds=math.inf):
        """There is `room` for that many models."""
        self.bundle = bundle
        self.loads = []
        self.may_load = threading.Event()
        self.may_load.set()
        self.fault = None
        self.available = math.inf
        self.open_at_load = []
        limits = pool.Limits(idle_seconds, room * (SIZE + CACHE), CACHE)
        self.pool = pool.Pool(self.load, limits, lambda: self.available)

    def load(self, folder):
        assert self.may_load.wait(60)
        if self.fault:
            raise self.fault
        self.open_at_load.append(sum(not model.closed for model in self.loads))
        self.loads.append(everlite.load(folder, 32, threads=1))
        return self.loads[-1]

    def using(self, name):
        return self.pool.using(pool.Installed(name, self.bundle, pool.stamp_of(self.bundle), "text", SIZE))

    async def ask(self, name):
        async with self.using(name) as model:
            return (await model.agenerate("a", 2, ignore_stop_tokens=True)).tokens

    def run(self, scenario):
        try:
            asyncio.run(scenario())
        finally:
            self.may_load.set()
            self.pool.close()
        assert self.loads
        assert all(model.closed for model in self.loads)


def test_requests_share_one_load_which_blocks_no_other_model_and_outlives_them(bundle):
    bench = Bench(bundle)

    @bench.run
    async def _():
        expected = await bench.ask("a")
        bench.may_load.clear()
        first, *others = [asyncio.create_task(bench.ask("b")) for _ in range(40)]
        assert await bench.ask("a") == expected
        assert not any(task.done() for task in others)
        first.cancel()
        bench.may_load.set()
        assert await asyncio.gather(*others) == [expected] * 39
        assert len(bench.loads) == 2


def test_an_idle_model_goes_and_one_in_use_stays(bundle):
    bench = Bench(bundle, idle_seconds=0)

    @bench.run
    async def _():
        async with bench.using("a") as model:
            await bench.ask("a")
            await bench.ask("b")
            bench.pool.sweep()
            assert bench.pool.loaded == {"a": model}
            assert len((await model.agenerate("a", 2, ignore_stop_tokens=True)).tokens) == 2
        bench.pool.sweep()
        assert not bench.pool.loaded


def test_the_least_recently_used_makes_room_first_and_busy_models_never_do(bundle):
    bench = Bench(bundle, room=2)

    @bench.run
    async def _():
        for name in "abac":
            await bench.ask(name)
        assert set(bench.pool.loaded) == {"a", "c"}
        assert bench.open_at_load == [0, 1, 1]
        async with bench.using("a"), bench.using("c"):
            with pytest.raises(ApiError, match="d does not fit beside what is in use, a, c") as refusal:
                await bench.ask("d")
            assert refusal.value.status == 429
        await bench.ask("d")
        assert set(bench.pool.loaded) == {"a", "d"}


def test_a_model_over_the_budget_runs_alone_and_stays(bundle):
    bench = Bench(bundle, room=0)

    @bench.run
    async def _():
        for name in "ab":
            await bench.ask(name)
            bench.pool.sweep()
            assert set(bench.pool.loaded) == {name}


def test_idle_models_give_way_to_other_programs(bundle):
    bench = Bench(bundle)

    @bench.run
    async def _():
        async with bench.using("a"):
            await bench.ask("b")
            await bench.ask("c")
            for available, staying in [(3 * SIZE, "abc"), (2 * SIZE, "ac"), (0, "a")]:
                bench.available = available
                bench.pool.sweep()
                assert set(bench.pool.loaded) == set(staying)


@pytest.mark.parametrize("fault", [everlite.Error("it is damaged"), MemoryError()], ids=repr)
def test_a_failed_load_tells_all_who_waited_and_is_tried_again(bundle, fault):
    bench = Bench(bundle)

    @bench.run
    async def _():
        expected = await bench.ask("a")
        bench.fault = fault
        errors = await asyncio.gather(bench.ask("b"), bench.ask("b"), return_exceptions=True)
        message = f"b cannot be loaded: {str(fault) or 'MemoryError'}"
        assert [(error.status, str(error)) for error in errors] == [(500, message)] * 2
        assert await bench.ask("a") == expected
        bench.fault = None
        assert await bench.ask("b") == expected


def test_a_removed_model_goes_once_it_is_idle(bundle, tmp_path):
    bench = Bench(shutil.copytree(bundle, tmp_path / "copy"))

    @bench.run
    async def _():
        async with bench.using("a") as model:
            (bench.bundle / "manifest.json").unlink()
            bench.pool.sweep()
            assert bench.pool.loaded == {"a": model}
        bench.pool.sweep()
        assert not bench.pool.loaded
