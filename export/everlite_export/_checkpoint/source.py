"""Finds a checkpoint's files, in a folder or on the Hugging Face hub. Only data is fetched: no code, no pickles."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from everlite import Error
from everlite._errors import first_line
from everlite._store import destination, home

_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)


@dataclass
class Source:
    name: str  # the hub id, or the folder's own name
    folder: Path | None  # None until something is fetched from the hub
    on_hub: bool
    revision: str | None = None

    @classmethod
    def find(cls, source: str | os.PathLike[str]) -> "Source":
        """Touches no network. A folder wins over a hub id of the same spelling."""
        if not isinstance(source, str | os.PathLike):
            raise Error(f"a checkpoint is a hub id or a folder, not {type(source).__name__}")
        path = os.path.expanduser(source)  # noqa: PTH111 (pathlib's raises on an unknown user)
        if os.path.isdir(path):  # noqa: PTH112 (pathlib's raises on a name that is too long)
            folder = Path(path).resolve()
            return cls(folder.name, folder, on_hub=False)
        if os.path.exists(path):  # noqa: PTH110
            raise Error(f"{source} is a file; give the folder that holds the checkpoint")
        if not _HUB_ID.fullmatch(path):
            raise Error(f"{str(source)!r:.200} is neither a folder nor a hub id of the form owner/model")
        return cls(path, None, on_hub=True)

    @property
    def short_name(self) -> str:
        return destination.short_name(self.name, [self.folder] if self.folder and not self.on_hub else [])

    def in_home(self, variant: str) -> Path:
        folder = home.model_folder(f"{self.name if self.on_hub else 'local/' + self.short_name}:{variant}")
        assert folder
        return folder

    def fetch(self, names: Sequence[str]) -> Path:
        """The folder, with those of the named files that the checkpoint has."""
        if self.on_hub and (names or not self.folder):
            self.folder = self._download(names)
            self.revision = self.folder.name
        assert self.folder
        return self.folder

    def _download(self, names: Sequence[str]) -> Path:
        from huggingface_hub import errors, snapshot_download  # slow to import
        from tqdm.auto import tqdm

        class Progress(tqdm):  # type: ignore[type-arg]
            """Shown on a terminal only, and only for a download that takes a while."""

            def __init__(self, *arguments: Any, name: str = "", **options: Any) -> None:
                options.update(disable=None, leave=False, delay=0.5)
                super().__init__(*arguments, **options)

        try:
            patterns = [glob.escape(name) for name in names]
            return Path(
                snapshot_download(self.name, revision=self.revision, allow_patterns=patterns, tqdm_class=Progress)
            )
        except errors.GatedRepoError:
            raise Error(f"{self.name} is gated; accept its terms on huggingface.co, then run `hf auth login`") from None
        except errors.RepositoryNotFoundError:
            raise Error(
                f"{self.name} is neither a folder nor a model on the hub; check the name, or `hf auth login`"
            ) from None
        except Exception as error:  # the hub's client passes on those of its HTTP library
            cause = error.__cause__ or error
            if status := getattr(getattr(cause, "response", None), "status_code", None):
                raise Error(f"the hub answers {status} for {self.name}; check the name and your access to it") from None
            if isinstance(cause, OSError) and cause.strerror and not isinstance(cause, ConnectionError):
                raise Error(f"cannot store the download of {self.name}: {cause.strerror}") from None
            raise Error(
                f"cannot reach the hub for {self.name} ({first_line(cause)}); connect, or give a folder"
            ) from None
