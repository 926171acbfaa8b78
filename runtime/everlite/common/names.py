"""The ways to spell a model: hub ids, hub URLs, and the short names of installed models."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from everlite.common import home
from everlite.common.errors import Error
from everlite.common.fingerprints import revision_tag

WEIGHTS = ("float32", "int8", "int4")
DEFAULT_BRANCH = "main"
LOCAL = "local"  # the owner of models that came from a folder or a file
HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)

_HUB_URL = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([^?#]*)(?:[?#].*)?", re.IGNORECASE)
_HUB_PAGE = re.compile(
    r"(?!(?:datasets|spaces|collections)/)(?P<model>[^/]+/[^/]+)"
    r"(?:/(?P<view>tree|commit|blob|resolve)/(?P<revision>refs/pr/\d+|[^/]+)(?:/(?P<path>.+))?)?"
)
_RUNNABLE_FILES = (".litertlm", ".task", ".tflite")


@dataclass(frozen=True)
class Name:
    model: str  # `owner/model`, or a short name
    variant: str | None = None  # what follows a colon
    revision: str | None = None  # of a URL


def parse(text: str) -> Name:
    """Raises Error for a URL on the hub that is not a checkpoint's."""
    body, colon, tag = text.rpartition(":")
    variant: str | None = tag
    if not colon or "/" in tag:
        body = text
        variant = None
    url = _HUB_URL.fullmatch(body)
    if not url:
        return Name(body, variant)
    page = _HUB_PAGE.fullmatch(url[1].rstrip("/"))
    if not page:
        raise Error(f"{text!r:.200} is not a model's page on the hub, such as hf.co/OWNER/MODEL")
    model = page["model"].removesuffix(".git")
    path = unquote(page["path"] or "")
    if path.endswith(_RUNNABLE_FILES):
        raise Error(f"fetch that file with `hf download {model} {path:.200}`, and run the path that it prints")
    is_in_subfolder = "/" in path or (path and page["view"] == "tree")
    if is_in_subfolder and not path.endswith(".gguf"):
        raise Error(f"{text!r:.200} is in a subfolder of {model}; download the checkpoint there, and give its folder")
    revision = unquote(page["revision"] or DEFAULT_BRANCH)
    return Name(model, variant, None if revision == DEFAULT_BRANCH else revision)


def spellings(model: str) -> list[str]:
    """What an installed `owner/model` answers to. A local one also does without its hash."""
    owner, _, short = model.partition("/")
    if owner == LOCAL and "-" in short:
        return [model, short, short.rpartition("-")[0]]
    return [model, short]


def _installed_model(wanted: str) -> str | None:
    """The one `owner/model` that answers to it. An exact spelling wins over one in another case."""
    models = sorted({name.partition(":")[0] for name in home.model_folders()})
    if wanted in models:
        return wanted
    found = [model for model in models if wanted.lower() in map(str.lower, spellings(model))]
    if len(found) > 1:
        raise _ambiguous(wanted, found)
    return found[0] if found else None


def _ambiguous(wanted: str, found: list[str]) -> Error:
    return Error(f"{wanted} could be {' or '.join(found)}; give one of those")


def installed_hub_id(text: str) -> str | None:
    """The hub id of the installed model that answers to `text`, which has no variant and is no URL."""
    model = _installed_model(text)
    if model is None or model.startswith(f"{LOCAL}/"):
        return None
    return model


def installed_variants(text: str) -> dict[str, Path]:
    """By full name: the variant that `text` names, or all of its model's. A URL's revision leaves only its exports."""
    name = parse(text)
    model = _installed_model(name.model)
    found = {}
    for full_name, folder in home.model_folders().items():
        parts = folder.name.split("+")
        if name.revision:
            tag = revision_tag(name.revision)
            if tag not in parts:
                continue
            parts.remove(tag)
        is_wanted = name.variant is None or name.variant.lower() == "+".join(parts).lower()
        if is_wanted and full_name.partition(":")[0] == model:
            found[full_name] = folder
    return found


def find_installed(text: str) -> Path | None:
    """With no variant it is the default one. A short name that lacks that settles for the only one."""
    name = parse(text)
    if name.variant is None:
        default = installed_variants(f"{text}:{home.DEFAULT_VARIANT}")
        if default or "/" in name.model:
            return next(iter(default.values()), None)
    found = installed_variants(text)
    if len(found) > 1:
        raise _ambiguous(text, list(found))
    return next(iter(found.values()), None)
