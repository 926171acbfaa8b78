"""Finds a checkpoint's files, in a folder or on the Hugging Face hub. Only data is fetched: no code, no pickles."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from everlite import Error
from everlite.common import advice, home
from everlite.common.fingerprints import safe_name
from everlite.common.names import DEFAULT_BRANCH, HUB_ID, parse
from everlite.common.records import read_json
from everlite.text import settings

CONFIG = "config.json"
PROCESSOR = "processor_config.json"
MODULES = "modules.json"  # of sentence-transformers
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_MODULE_FILES = ["*sentence_*.json", "[0-9]*/*"]
_REVISION = re.compile(r"(?!.*\.\.)\w[^\s\\:*?\"<>|\0]{0,199}")


def _check_revision(revision: object) -> None:
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise Error(f"revision must name a branch, tag or commit, not {revision!r:.40}")


def _refuse_gguf_repository(repo: str, original: str) -> None:
    from everlite_export._checkpoint import hub

    files, base = hub.listing(repo)
    if _has_only_gguf(files) or (not files and repo.lower().endswith("gguf")):
        raise Error(f"{repo} holds GGUF files; {advice.for_gguf(original, base)}")


def _has_only_gguf(files: Sequence[str]) -> bool:
    suffixes = {Path(name).suffix for name in files}
    return ".gguf" in suffixes and ".safetensors" not in suffixes


@dataclass
class Source:
    name: str  # the hub id, or the folder's own name
    folder: Path | None  # None until something is fetched from the hub
    on_hub: bool
    revision: str | None = None  # as the user gave it
    commit: str | None = None  # that the first download found; later ones keep to it
    _fetched: list[str] = field(default_factory=list)

    @classmethod
    def find(cls, source: str | os.PathLike[str], revision: str | None = None) -> "Source":
        """Touches no network, but to explain a GGUF name. A folder wins over a hub id of the same spelling."""
        if not isinstance(source, str | os.PathLike):
            raise Error(f"a checkpoint is a hub id or a folder, not {type(source).__name__}")
        _check_revision(revision)
        path = os.path.expanduser(source)  # noqa: PTH111 (pathlib's raises on an unknown user)
        if os.path.isdir(path):  # noqa: PTH112 (pathlib's raises on a name that is too long)
            if revision is not None:
                raise Error(f"{source} is a folder, and only a hub id has revisions")
            folder = Path(path).resolve()
            return cls(folder.name, folder, on_hub=False)
        if os.path.exists(path):  # noqa: PTH110
            advice.refuse_gguf_file(Path(path))
            raise Error(f"{source} is a file; give the folder that holds the checkpoint")
        name = parse(path)
        if "gguf" in path.lower() and HUB_ID.fullmatch(name.model) and path != name.model:
            _refuse_gguf_repository(name.model, path)
        if name.variant is not None or not HUB_ID.fullmatch(name.model):
            problem = f"{str(source)!r:.200} is neither a folder nor a hub id of the form owner/model"
            raise Error(advice.explained(path, problem))
        _check_revision(name.revision)
        if revision and name.revision and revision != name.revision:
            raise Error(f"the URL names the revision {name.revision}, and {revision} was asked for too; give one")
        revision = revision or name.revision
        if revision == DEFAULT_BRANCH:
            revision = None
        return cls(name.model, None, on_hub=True, revision=revision)

    @property
    def short_name(self) -> str:
        """For a folder, it changes when a file that an export reads does."""
        if self.on_hub:
            return self._short_name([])
        return self._short_name([CONFIG, PROCESSOR, *self.weight_files(), *self._module_files()])

    def _module_files(self) -> list[str]:
        folder = self.fetch([])
        if not self.has(MODULES):
            return []
        paths = sorted(path for pattern in _MODULE_FILES for path in folder.glob(pattern))
        return [MODULES, *(str(path.relative_to(folder)) for path in paths)]

    @property
    def adapter_name(self) -> str:
        """The same, for its use as an adapter."""
        return self._short_name([ADAPTER_CONFIG, ADAPTER_WEIGHTS])

    def _short_name(self, names: Sequence[str]) -> str:
        if self.on_hub:
            return safe_name(self.name, [])
        folder = self.fetch([])
        paths = [folder / name for name in (*names, *settings.FILES)]
        return safe_name(self.name, [path for path in paths if path.is_file()])

    def in_home(self, variant: str) -> Path:
        name = self.name if self.on_hub else f"local/{self.short_name}"
        folder = home.model_folder(f"{name}:{variant}")
        assert folder
        return folder

    def fetch(self, names: Sequence[str]) -> Path:
        """The folder, with those of the named files that the checkpoint has."""
        new = [name for name in names if name not in self._fetched]
        if self.on_hub and new:
            from everlite_export._checkpoint import hub

            self.folder = hub.download(self.name, self.commit or self.revision, [*self._fetched, *new])
            self.commit = self.folder.name
            self._fetched += new
            home.note_download(self.name, self.commit)
        assert self.folder
        return self.folder

    def has(self, name: str) -> bool:
        return (self.fetch([name]) / name).is_file()

    def weight_files(self) -> list[str]:
        """The names of the one file of weights, or of the index and its shards. Empty if there is neither."""
        if self.has(WEIGHTS):
            return [WEIGHTS]
        if not self.has(WEIGHT_INDEX):
            return []
        index = self.fetch([]) / WEIGHT_INDEX
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(n, str) and Path(n).name == n for n in shards.values()):
            raise Error(f"{index} must have a weight_map that names files in its own folder")
        return [WEIGHT_INDEX, *sorted(set(shards.values()))]

    def refuse_gguf(self) -> None:
        """Some GGUF repositories have a config.json too, so their name is also a reason to look."""
        if self.on_hub:
            if "gguf" in self.name.lower() or not self.has(CONFIG):
                _refuse_gguf_repository(self.name, self.name)
            return
        folder = self.fetch([])
        if _has_only_gguf([path.name for path in folder.glob("*")]):
            advice.refuse_gguf_file(min(folder.glob("*.gguf")))

    def adapter_base(self) -> "Source | None":
        """If this is an adapter with no model beside it, the model that it was trained on."""
        if self.has(CONFIG) or not self.has(ADAPTER_CONFIG):
            return None
        config = read_json(self.fetch([]) / ADAPTER_CONFIG)
        base = config.get("base_model_name_or_path")
        try:
            return Source.find(base or "", config.get("revision"))
        except Error:
            raise Error(
                f"{self.name} is an adapter for {base!r:.80}, which is not here; export that model with --lora"
            ) from None
