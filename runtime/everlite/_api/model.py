"""A loaded model."""

from collections.abc import AsyncIterator, Sequence
from typing import Any, NoReturn, Self, Unpack, overload

import numpy as np

from everlite._api import options, saving
from everlite._api.engine import Engine, HasEngine
from everlite._api.history import History
from everlite._api.options import Options
from everlite._api.requests import Prompt, Request
from everlite._api.session import Session
from everlite._api.stream import Handle, Stream, in_background, in_foreground
from everlite._engine.status import Status
from everlite._tasks import results
from everlite._tasks.results import Chunk, Result
from everlite.common import checks
from everlite.common.arrays import Array
from everlite.common.errors import Error
from everlite.format.bundle import PathLike
from everlite.format.catalog import BUILT_IN


def _is_batch(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(p, str | list | tuple | np.ndarray) for p in prompt[:1])


class Model(HasEngine):
    """Weights, a tokenizer and an eviction rule. Get one from `load`. Any thread may use it at any time."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._scheduler = engine.scheduler
        self.path = engine.bundle.folder
        self.tokenizer = engine.tokenizer
        self.threads = engine.limits.threads
        self.kernels = engine.backend.selection.kernels or BUILT_IN
        self.products = "gpu" if engine.backend.adapter else engine.backend.selection.products
        self.adapter = engine.backend.adapter
        self.device = "gpu" if self.adapter else "cpu"
        self.max_sessions = engine.limits.max_sessions
        self.queue = engine.limits.queue
        self.context = engine.rule.context
        self.keep = engine.rule.keep
        self.drop = engine.rule.drop

    @property
    def closed(self) -> bool:
        return self._scheduler.closed

    def session(self) -> Session:
        """A new, empty conversation."""
        sequence = self._engine.new_sequence()
        return Session(self._engine, History(sequence.tokens, 0, sequence.rule), sequence)

    def restore(self, file: PathLike, *, reread: bool = False) -> Session:
        """The session that `Session.save` wrote, with the same export and the same eviction settings.

        reread: other settings, or another export of the same checkpoint, are then no error. There is a ContextWarning,
        and the session's tokens are read again at its first use.
        """
        history, sequence = saving.restore(self._engine, checks.path("file", file), bool(reread))
        self._scheduler.between_steps(lambda: self._engine.count(sequence))
        return Session(self._engine, history, sequence)

    def stream(self, prompt: Prompt, max_tokens: int | None = 256, **choices: Unpack[Options]) -> Stream:
        """`Session.stream` with no session. A prefix that a recent request has read is not read again."""
        return in_foreground(self._scheduler, lambda handle: self._start(handle, [prompt], max_tokens, choices))

    @overload
    def generate(self, prompt: Prompt, max_tokens: int | None = ..., **choices: Unpack[Options]) -> Result: ...  # type: ignore[overload-overlap]
    @overload
    def generate(
        self, prompt: Sequence[Prompt], max_tokens: int | None = ..., **choices: Unpack[Options]
    ) -> list[Result]: ...
    def generate(self, prompt: Any, max_tokens: int | None = 256, **choices: Unpack[Options]) -> Result | list[Result]:
        """`stream`, joined. A list of prompts shares its steps, and gives a list of results."""
        if not _is_batch(prompt):
            return self._generate_all([prompt], max_tokens, choices)[0]
        return self._generate_all(prompt, max_tokens, choices)

    def astream(self, prompt: Prompt, max_tokens: int | None = 256, **choices: Unpack[Options]) -> AsyncIterator[Chunk]:
        """`stream` for asyncio. It never blocks the event loop."""
        return in_background(self._scheduler, lambda handle: self._start(handle, [prompt], max_tokens, choices))

    async def agenerate(self, prompt: Prompt, max_tokens: int | None = 256, **choices: Unpack[Options]) -> Result:
        """`generate` for asyncio, for one prompt. Those that are awaited together share their steps."""
        return results.join([chunk async for chunk in self.astream(prompt, max_tokens, **choices)])

    def encode_prompt(self, prompt: Prompt, **choices: Unpack[Options]) -> list[int]:
        """The tokens that `stream` would read: with the chat template applied, and any tools shown."""
        return Request.of(self._engine, prompt, options.checked(self._engine, None, choices)).ids.tolist()

    def transcribe(self, *_: object, **__: object) -> NoReturn:
        raise Error(f"{self._engine.manifest.source} is a text model, so it cannot transcribe")

    def embed(self, *_: object, **__: object) -> Array:
        raise Error(f"{self._engine.manifest.source} is a text model, so it cannot embed; load an embedding model")

    aembed = embed

    def status(self) -> Status:
        """Waits for the current step to end."""
        scheduler = self._scheduler
        memory = self._engine.memory

        def read() -> Status:
            running = len(scheduler.active)
            return Status(running, scheduler.waiting, memory.used, scheduler.steps, scheduler.rows, memory.swapped_out)

        return scheduler.inspect(read)

    def close(self) -> None:
        """Frees the weights and the threads. From a signal handler, it takes effect when the current step ends."""
        self._scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generate_all(self, prompts: Sequence[Any], max_tokens: int | None, choices: Options) -> list[Result]:
        with Handle() as handle:
            self._start(handle, prompts, max_tokens, choices, runs_ahead=True)
            return [results.join(Stream(self._scheduler, task)) for task in handle.tasks]

    def _start(
        self, handle: Handle, prompts: Sequence[Any], max_tokens: int | None, choices: Options, runs_ahead: bool = False
    ) -> None:
        engine = self._engine
        checked = options.checked(engine, max_tokens, choices)
        requests = [Request.of(engine, prompt, checked) for prompt in prompts]

        def submit() -> None:
            self._scheduler.require_room()
            prefixes = engine.memory.prefixes
            running = [task.sequence for task in self._scheduler.active if task.shared_prompt is not None]
            for request in requests:
                sequence = prefixes.take(request.ids, request.rule or engine.rule, running)
                task = request.replace_tokens(engine, sequence or engine.new_sequence())
                task.shared_prefix = prefixes.missed(request.ids, task.sequence, running)
                task.shared_prompt = len(request.ids)
                task.runs_ahead = runs_ahead
                handle.add(task)
            self._scheduler.submit(*handle.tasks)

        self._scheduler.between_steps(submit)
