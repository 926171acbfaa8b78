"""Downloads from the Hugging Face hub. Its client is slow to import, so only a download imports this module."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm.auto import tqdm

from everlite import Error
from everlite.common import advice
from everlite.common.errors import first_line

_COMMIT = re.compile("[0-9a-f]{40}")
_LISTING_SECONDS = 10
_TOO_MANY_REQUESTS = 429
_SERVER_ERRORS = range(500, 600)


class _Progress(tqdm):  # type: ignore[type-arg]
    """Shown on a terminal only, and only for a download that takes a while."""

    def __init__(self, *arguments: Any, name: str = "", **options: Any) -> None:
        options.update(disable=None, leave=False, delay=0.5)
        super().__init__(*arguments, **options)


def download(repo: str, revision: str | None, names: Sequence[str]) -> Path:
    """A snapshot folder, named after its commit. A named file that it lacks is one that the commit lacks."""
    patterns = [glob.escape(name) for name in names]
    try:
        snapshot = huggingface_hub.snapshot_download(
            repo, revision=_commit(repo, revision, names[0]), allow_patterns=patterns, tqdm_class=_Progress
        )
        folder = Path(snapshot)
        # When the hub fails, its client returns whatever part of the snapshot is cached.
        absent = {name for name in names if not (folder / name).exists()}
        missing = _published(repo, folder.name, absent)
    except Exception as error:  # the hub's client passes on those of its HTTP library
        raise _explained(error, repo, revision) from None
    if missing:
        raise Error(f"the download of {repo} stopped before {min(missing)}; try again")
    return folder


def listing(repo: str) -> tuple[list[str], str | None]:
    """A repository's files, and the model that its card says it was made from. Both are empty if the hub fails."""
    try:
        info = huggingface_hub.model_info(repo, timeout=_LISTING_SECONDS)
    except Exception:  # as in `download`
        return [], None
    base = info.card_data.get("base_model") if info.card_data else None
    if isinstance(base, list) and len(base) == 1:
        base = base[0]
    return [file.rfilename for file in info.siblings or []], base if isinstance(base, str) else None


def _commit(repo: str, revision: str | None, name: str) -> str | None:
    """The commit that a file is served from, since a mirror's record of a branch can name one that it cannot list."""
    if revision and _COMMIT.fullmatch(revision):
        return revision
    try:  # asked first, because a download retries for minutes when the hub is busy
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repo, name, revision=revision))
    except Exception:  # the snapshot then uses the cache, or reports the cause
        return revision
    file = huggingface_hub.hf_hub_download(repo, name, revision=revision, tqdm_class=_Progress)
    return Path(file).parent.name


def _published(repo: str, commit: str, names: set[str]) -> set[str]:
    """Those of the files that the commit has. Asks the hub only if the cache cannot tell."""
    unknown = {name for name in names if huggingface_hub.try_to_load_from_cache(repo, name, revision=commit) is None}
    if not unknown:
        return set()
    try:
        listed = [file.path for file in huggingface_hub.get_cached_repo_tree(repo, revision=commit)]
    except errors.CachedRepoTreeNotFoundError:
        listed = huggingface_hub.list_repo_files(repo, revision=commit)
    return unknown.intersection(listed)


def _explained(error: Exception, repo: str, revision: str | None) -> Error:
    if isinstance(error, errors.GatedRepoError):
        return Error(f"{repo} is gated; accept its terms on huggingface.co, then run `hf auth login`")
    if isinstance(error, errors.RepositoryNotFoundError):
        problem = f"{repo} is neither a folder nor a model on the hub"
        return Error(advice.explained(repo, problem, "check the name, or `hf auth login`"))
    if isinstance(error, errors.RevisionNotFoundError):
        return Error(f"{repo} has no branch, tag or commit {revision!r:.80}; check the revision")
    cause = error.__cause__ or error
    response = getattr(cause, "response", None)
    status = getattr(response, "status_code", None)
    if status == _TOO_MANY_REQUESTS or status in _SERVER_ERRORS:
        return Error(f"the hub is busy (it answers {status} for {repo}); try again in a few minutes")
    if status:
        remedy = advice.installed_like(repo) or "check the name and your access to it"
        return Error(f"the hub answers {status} for {repo}; {remedy}")
    if isinstance(cause, OSError) and cause.strerror and not isinstance(cause, ConnectionError):
        return Error(f"cannot store the download of {repo}: {cause.strerror}")
    return Error(f"cannot reach the hub for {repo} ({first_line(cause)}); connect, or give a folder")
