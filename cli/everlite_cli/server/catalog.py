"""The models that are served, and the names that they answer to."""

import abc
import asyncio
import time
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from pathlib import Path
from typing import TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, HTTPConnection, Request

import everlite
from everlite.common import advice, home, names
from everlite_cli.server import pool
from everlite_cli.server.answering import while_wanted
from everlite_cli.server.bodies import Json
from everlite_cli.server.errors import ApiError
from everlite_cli.server.pool import AnyModel, Installed, Pool
from everlite_cli.server.visits import Visit

_KINDS = {everlite.Model: "text", everlite.SpeechModel: "speech", everlite.EmbeddingModel: "embedding"}
_LONGEST_NAME = 512  # characters; no installed model's is longer

M = TypeVar("M", everlite.Model, everlite.SpeechModel, everlite.EmbeddingModel)


def _installed_folder(wanted: str) -> Path | None:
    """By name alone; a client may not probe paths."""
    if len(wanted) > _LONGEST_NAME:
        return None
    return names.find_installed(wanted)


class Catalog(abc.ABC):
    def __init__(self, aliases: Mapping[str, str]) -> None:
        """`aliases` lead to the models' own names."""
        self._aliases = aliases
        self._started = int(time.time())

    @property
    @abc.abstractmethod
    def loaded(self) -> Mapping[str, AnyModel]: ...

    @abc.abstractmethod
    def _kinds(self) -> dict[str, str]:
        """Of every model that is served, by name. Blocks."""

    @abc.abstractmethod
    def _known(self, wanted: str) -> tuple[str, str] | None:
        """The name and the kind of the model that answers to it. Blocks."""

    @abc.abstractmethod
    def _require_fallback(self, wanted: str | None) -> None:
        """Raises unless the only model of a kind may answer to this unknown name."""

    @abc.abstractmethod
    def _using(self, name: str) -> AbstractAsyncContextManager[AnyModel]: ...

    def _find(self, wanted: str | None, kind: str | None) -> tuple[str, str]:
        """A name and a kind. With no `kind`, any will do. Blocks."""
        known = self._known(self._aliases.get(wanted, wanted)) if wanted else None
        if known:
            found = known[1]
            if kind not in (None, found):
                article = "an" if found == "embedding" else "a"
                raise ApiError(400, f"{wanted:.200} is {article} {found} model, which this route cannot use", "model")
            return known
        self._require_fallback(wanted)
        among = {name: found for name, found in self._kinds().items() if kind in (None, found)}
        if len(among) != 1:
            message = f"there is no model {wanted!r:.100}; for this route the server has {', '.join(among) or 'none'}"
            raise ApiError(404, message, "model", "model_not_found")
        return among.popitem()

    async def take(self, connection: HTTPConnection, wanted: str | None, kind: type[M]) -> tuple[str, M]:
        """With its name. It stays loaded until the connection's request ends. Call it once the body has been read."""
        visit = Visit.of(connection.scope)
        name, _ = await run_in_threadpool(self._find, wanted, _KINDS[kind])
        visit.model = name
        if name not in visit.models:
            taking = asyncio.create_task(visit.held.enter_async_context(self._using(name)))
            # A socket has a reader of its own, which cancels this if the client leaves.
            if isinstance(connection, Request) and not await while_wanted(taking, connection.receive):
                raise ClientDisconnect
            visit.models[name] = await taking
        model = visit.models[name]
        assert isinstance(model, kind)
        return name, model

    def _card(self, wanted: str, name: str, kind: str) -> Json:
        return {
            "id": wanted,
            "object": "model",
            "kind": kind,
            "loaded": name in self.loaded,
            "created": self._started,
            "owned_by": "everlite",
        }

    async def card(self, wanted: str) -> Json:
        return self._card(wanted, *await run_in_threadpool(self._find, wanted, None))

    async def cards(self) -> list[Json]:
        kinds = await run_in_threadpool(self._kinds)
        listed = {name: name for name in kinds} | dict(self._aliases)
        return [self._card(wanted, name, kinds[name]) for wanted, name in listed.items() if name in kinds]


class NamedModels(Catalog):
    """Those of the command line, which are loaded for as long as the server runs."""

    def __init__(self, models: Mapping[str, AnyModel], aliases: Mapping[str, str]) -> None:
        super().__init__(aliases)
        self._models = models
        self._by_folder = {model.path.resolve(): name for name, model in models.items()}

    @property
    def loaded(self) -> Mapping[str, AnyModel]:
        return self._models

    def _kinds(self) -> dict[str, str]:
        return {name: _KINDS[type(model)] for name, model in self._models.items()}

    def _known(self, wanted: str) -> tuple[str, str] | None:
        kinds = self._kinds()
        if wanted in kinds:
            return wanted, kinds[wanted]
        with suppress(everlite.Error):  # it is ambiguous, and the message would name models that are not served
            folder = home.model_folder(wanted) or _installed_folder(wanted)
            name = folder and self._by_folder.get(folder.resolve())
            if name:
                return name, kinds[name]
        return None

    def _require_fallback(self, wanted: str | None) -> None:
        """Any name will do."""

    def _using(self, name: str) -> AbstractAsyncContextManager[AnyModel]:
        return nullcontext(self._models[name])


class InstalledModels(Catalog):
    """Whatever is in EVERLITE_HOME when a request comes."""

    def __init__(self, models: Pool, aliases: Mapping[str, str]) -> None:
        super().__init__(aliases)
        self._pool = models
        self._entries: dict[str, Installed] = {}  # as each was last seen

    @property
    def loaded(self) -> Mapping[str, AnyModel]:
        return self._pool.loaded

    def _entry(self, name: str, folder: Path) -> Installed:
        stamp = pool.stamp_of(folder)
        if name not in self._entries or self._entries[name].stamp != stamp:
            try:
                info = everlite.describe_bundle(folder)
            except everlite.Error as error:
                raise pool.failure(name, str(error)) from None
            self._entries[name] = Installed(name, folder, stamp, info.kind, info.size)
        return self._entries[name]

    def _kinds(self) -> dict[str, str]:
        kinds = {}
        for name, folder in home.model_folders().items():
            with suppress(ApiError):  # a request that names it hears why
                kinds[name] = self._entry(name, folder).kind
        return kinds

    def _known(self, wanted: str) -> tuple[str, str] | None:
        folder = _installed_folder(wanted)
        if not folder:
            return None
        name = installed_name(folder)
        return name, self._entry(name, folder).kind

    def _require_fallback(self, wanted: str | None) -> None:
        """Models come and go, and one must not answer in the place of another."""
        if wanted:
            remedy = advice.installed_like(wanted[:_LONGEST_NAME]) or "/v1/models lists those that are"
            raise ApiError(404, f"no model {wanted!r:.100} is installed; {remedy}", "model", "model_not_found")

    def _using(self, name: str) -> AbstractAsyncContextManager[AnyModel]:
        return self._pool.using(self._entries[name])


def installed_name(folder: Path) -> str:
    """As in `everlite.list_bundles`."""
    owner, model, variant = folder.parts[-3:]
    return f"{owner}/{model}:{variant}"
