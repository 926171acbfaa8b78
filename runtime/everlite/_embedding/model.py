"""A loaded embedding model."""

from collections.abc import Iterable
from typing import NoReturn, Self

from everlite._embedding import pooling
from everlite._embedding.backend import EmbeddingBackend
from everlite._embedding.task import EmbeddingRunner, EmbeddingTask
from everlite._embedding.texts import Text, TextReader
from everlite._engine.scheduler import Scheduler
from everlite._engine.status import Status
from everlite._engine.waking import wake_event
from everlite.common import checks
from everlite.common.arrays import Array
from everlite.common.errors import Error, warn
from everlite.format.bundle import Bundle
from everlite.format.catalog import BUILT_IN
from everlite.format.embedding import EmbeddingManifest
from everlite.text.opening import open_tokenizer


class EmbeddingModel:
    """Get one from `load`. Any thread may use it at any time."""

    def __init__(
        self, bundle: Bundle[EmbeddingManifest], context: int | None, threads: int, max_sessions: int, queue: int
    ) -> None:
        manifest = bundle.manifest
        framing = manifest.framing
        if context is None:
            context = framing.max_length
        shortest = len(framing.prefix) + 1 + len(framing.suffix)
        self._manifest = manifest
        self.path = bundle.folder
        self.threads = threads
        self.context = checks.integer("context", context, shortest, framing.max_length)
        self.width = manifest.pooling.width
        self.prompts = dict(framing.prompts)
        self.tokenizer = open_tokenizer(bundle)
        self._reader = TextReader(manifest, self.tokenizer, self.context)
        self._backend = EmbeddingBackend(bundle, threads)
        self._scheduler = Scheduler(EmbeddingRunner(self._backend), max_sessions, queue)
        self.kernels = self._backend.selection.kernels or BUILT_IN
        self.products = self._backend.selection.products

    @property
    def closed(self) -> bool:
        return self._scheduler.closed

    def embed(
        self,
        texts: Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
    ) -> Array:
        """float32 [len(texts), width]. A text of more than `context` tokens is cut, with a ContextWarning.

        prompt_name: which of `prompts` goes before each text. Left out, it is the checkpoint's default, if it has one.
        prompt: text to go there instead.
        dimensions: keeps only the first so many channels, and normalises those if the model normalises.
        """
        task = self._task(self._reader.read(texts, prompt_name, prompt), dimensions)
        self._scheduler.complete([task], lambda: self._submit(task))
        return pooling.finished(self._manifest.pooling, task.vectors, dimensions)

    async def aembed(
        self,
        texts: Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
    ) -> Array:
        """`embed` for asyncio. It never blocks the event loop, and cancelling it ends its work within a step."""
        import asyncio  # slow to import, and loaded already if we are here

        task = self._task(await asyncio.to_thread(self._reader.read, texts, prompt_name, prompt), dimensions)
        changed = wake_event(task)
        try:
            await asyncio.to_thread(self._scheduler.between_steps, lambda: self._submit(task))
            while not task.ended:
                self._scheduler.drive_in_background()
                await changed.wait()
                changed.clear()
        finally:
            task.cancelled = True
        if task.error:
            raise task.error
        return pooling.finished(self._manifest.pooling, task.vectors, dimensions)

    def count_tokens(
        self, texts: Iterable[str], *, prompt_name: str | None = None, prompt: str | None = None
    ) -> list[int]:
        """Of each text with its prompt and special tokens, before any is cut."""
        return [text.uncut for text in self._reader.read(texts, prompt_name, prompt)]

    def generate(self, *_: object, **__: object) -> NoReturn:
        raise Error(f"{self._manifest.source} is an embedding model, so it cannot generate; use `embed`")

    agenerate = generate
    stream = generate
    astream = generate
    session = generate

    def transcribe(self, *_: object, **__: object) -> NoReturn:
        raise Error(f"{self._manifest.source} is an embedding model, so it cannot transcribe; use `embed`")

    def status(self) -> Status:
        """Waits for the current step to end."""
        scheduler = self._scheduler

        def read() -> Status:
            return Status(len(scheduler.active), scheduler.waiting, 0, scheduler.steps, scheduler.rows, 0)

        return scheduler.inspect(read)

    def close(self) -> None:
        self._scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _task(self, texts: list[Text], dimensions: int | None) -> EmbeddingTask:
        if dimensions is not None:
            checks.integer("dimensions", dimensions, 1, self.width)
        self._backend.require_memory(max((len(text.ids) for text in texts), default=0))
        cut = [text.uncut for text in texts if text.uncut > self.context]
        if cut:
            warn(
                f"{len(cut)} of {len(texts)} texts had to be cut to {self.context} tokens, the longest from {max(cut)};"
                " split them to embed the rest"
            )
        return EmbeddingTask(texts, self._manifest.full_width, self._backend.step_rows)

    def _submit(self, task: EmbeddingTask) -> None:
        self._scheduler.require_room()
        self._scheduler.submit(task)
