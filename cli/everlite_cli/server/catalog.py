"""The models that are served, and the names that they answer to."""

import time
from collections.abc import Mapping
from typing import TypeVar

import everlite
from everlite.common import home
from everlite_cli.server.bodies import Json
from everlite_cli.server.errors import ApiError

Models = Mapping[str, everlite.Model | everlite.SpeechModel | everlite.EmbeddingModel]
M = TypeVar("M")


class Catalog:
    def __init__(self, models: Models, aliases: Mapping[str, str]) -> None:
        """`aliases` lead to the names of `models`."""
        self.models = models
        self._text = {name: model for name, model in models.items() if isinstance(model, everlite.Model)}
        self._speech = {name: model for name, model in models.items() if isinstance(model, everlite.SpeechModel)}
        self._embedding = {name: model for name, model in models.items() if isinstance(model, everlite.EmbeddingModel)}
        self._aliases = aliases
        self._by_folder = {model.path.resolve(): name for name, model in models.items()}
        self._started = int(time.time())

    def _known(self, wanted: str) -> str | None:
        if wanted in self.models or wanted in self._aliases:
            return self._aliases.get(wanted, wanted)
        folder = home.model_folder(wanted)  # only an installed model's name; a client may not probe other paths
        return self._by_folder.get(folder.resolve()) if folder else None

    def _find(self, wanted: str | None, among: Mapping[str, M]) -> tuple[str, M]:
        name = self._known(wanted or "")
        if name and name not in among:
            article = "an" if name in self._embedding else "a"
            raise ApiError(400, f"{wanted} is {article} {self._kind(name)} model, which this route cannot use", "model")
        if not name and len(among) != 1:
            message = f"there is no model {wanted!r:.100}; for this route the server has {', '.join(among) or 'none'}"
            raise ApiError(404, message, "model", "model_not_found")
        name = name or next(iter(among))
        return name, among[name]

    def text(self, wanted: str | None) -> tuple[str, everlite.Model]:
        return self._find(wanted, self._text)

    def speech(self, wanted: str | None) -> everlite.SpeechModel:
        return self._find(wanted, self._speech)[1]

    def embedding(self, wanted: str | None) -> tuple[str, everlite.EmbeddingModel]:
        return self._find(wanted, self._embedding)

    def _kind(self, name: str) -> str:
        if name in self._embedding:
            return "embedding"
        return "text" if name in self._text else "speech"

    def card(self, wanted: str) -> Json:
        name, _ = self._find(wanted, self.models)
        return {
            "id": wanted,
            "object": "model",
            "kind": self._kind(name),
            "created": self._started,
            "owned_by": "everlite",
        }

    def cards(self) -> list[Json]:
        return [self.card(name) for name in [*self.models, *self._aliases]]
