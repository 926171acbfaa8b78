"""The files that sentence-transformers keeps beside a checkpoint, in its old layout and its new one."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from everlite import Error
from everlite.common import files
from everlite.common.errors import first_line
from everlite.common.records import read_json, read_optional_json
from everlite.format.embedding import MAX_LENGTH, PoolingMode
from everlite_export._checkpoint.config import Config
from everlite_export._checkpoint.source import CONFIG, MODULES, WEIGHTS, Source
from everlite_export._notices import warn

MODEL_CONFIG = "config_sentence_transformers.json"
TRANSFORMER_CONFIGS = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "camembert", "xlm-roberta")]
_FOLDER = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
_MOST_BYTES = 1 << 20
_VECTORS = "sentence_embedding"
_OLD_MODES: dict[str, PoolingMode] = {  # in the order in which their results are joined
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TEXT_ALONE = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}


@dataclass(frozen=True)
class Module:
    kind: str  # the name of its class
    config: Config
    weights: Path | None = None


@dataclass(frozen=True)
class Recipe:
    """What stands on both sides of the transformer."""

    max_length: int | None
    lower_case: bool
    prompts: dict[str, str]
    default_prompt: str | None
    modes: list[PoolingMode]
    include_prompt: bool
    layers: list[Module]  # Dense and Normalize, after the pooling
    normalise: bool  # after those
    truncate_dim: int | None


def _listed(source: Source) -> list[tuple[str, str]]:
    """Each module's class and folder."""
    try:
        entries = json.loads(files.read_whole(source.fetch([MODULES]) / MODULES, _MOST_BYTES))
        listed = [(str(entry["type"]), str(entry["path"])) for entry in entries]
    except (ValueError, RecursionError, TypeError, KeyError) as error:
        raise Error(f"{MODULES} must be a JSON list of modules with a type and a path ({first_line(error)})") from None
    for kind, _ in listed:
        if not kind.startswith("sentence_transformers."):
            raise Error(f"{MODULES} names the module {kind!r:.80}, which is not sentence-transformers' own")
    listed = [(kind.rpartition(".")[2], folder) for kind, folder in listed]
    kinds = [kind for kind, _ in listed]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
        supported = "Transformer, Pooling, then any Dense and Normalize"
        raise Error(f"{MODULES} has {', '.join(kinds) or 'no modules':.200}; supported: {supported}")
    if listed[0][1] not in ("", "."):
        raise Error(f"{MODULES} puts the transformer in {listed[0][1]!r:.40}; save the model again, with it at the top")
    return listed


def _module(source: Source, kind: str, folder: str) -> Module:
    if not _FOLDER.fullmatch(folder):
        raise Error(f"{MODULES} has the path {folder!r:.40}, which must name a folder beside it")
    name = f"{folder}/{CONFIG}"
    path = source.fetch([name]) / name
    config = Config(read_optional_json(path) if kind == "Normalize" else read_json(path), name)
    for key in ("module_input_name", "module_output_name"):
        config.choice(key, [_VECTORS], _VECTORS)
    if kind != "Dense":
        return Module(kind, config)
    if not source.has(f"{folder}/{WEIGHTS}"):
        raise Error(f"{source.name} has no {folder}/{WEIGHTS}; pickled weights are never read, so convert them")
    return Module(kind, config, path.with_name(WEIGHTS))


def _modes(c: Config) -> list[PoolingMode]:
    old = [mode for key, mode in _OLD_MODES.items() if c.flag(key)]
    given = c.get("pooling_mode", old or "mean")
    modes = given if isinstance(given, list) else [given]
    if not modes or any(mode not in get_args(PoolingMode) for mode in modes):
        raise c.refuse("pooling_mode", f"one or more of {', '.join(get_args(PoolingMode))}")
    return modes


def _transformer_config(source: Source) -> Config:
    for name in TRANSFORMER_CONFIGS:
        if source.has(name):
            return Config(read_json(source.fetch([]) / name), name)
    return Config({})


def _prompts(c: Config) -> tuple[dict[str, str], str | None]:
    prompts = {name: "" if text is None else text for name, text in c.section("prompts").values.items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise c.refuse("prompts", "a string for each name")
    return prompts, c.choice("default_prompt_name", [None, *prompts])


def _optional_integer(c: Config, key: str, high: int) -> int | None:
    return None if c.get(key) is None else c.integer(key, high=high)


def read_recipe(source: Source) -> Recipe:
    if not source.has(MODULES):
        warn(f"{source.name} has no {MODULES}, so its vectors are the mean of its tokens', as in sentence-transformers")
        return Recipe(None, False, {}, None, ["mean"], True, [], False, None)
    pooling, *layers = (_module(source, kind, folder) for kind, folder in _listed(source)[1:])
    normalise = bool(layers) and layers[-1].kind == "Normalize"
    model = Config(read_optional_json(source.fetch([MODEL_CONFIG]) / MODEL_CONFIG), MODEL_CONFIG)
    model.choice("model_type", ["SentenceTransformer"], "SentenceTransformer")
    transformer = _transformer_config(source)
    transformer.choice("transformer_task", ["feature-extraction"], "feature-extraction")
    transformer.choice("modality_config", [_TEXT_ALONE], _TEXT_ALONE)
    transformer.choice("module_output_name", ["token_embeddings"], "token_embeddings")
    prompts, default_prompt = _prompts(model)
    recipe = Recipe(
        max_length=_optional_integer(transformer, "max_seq_length", MAX_LENGTH),
        lower_case=transformer.flag("do_lower_case"),
        prompts=prompts,
        default_prompt=default_prompt,
        modes=_modes(pooling.config),
        include_prompt=pooling.config.flag("include_prompt", True),
        layers=layers[:-1] if normalise else layers,
        normalise=normalise,
        truncate_dim=_optional_integer(model, "truncate_dim", MAX_LENGTH),
    )
    transformer.ignore("unpad_inputs")
    transformer.require_all_read()
    pooling.config.ignore("word_embedding_dimension", "embedding_dimension")
    pooling.config.require_all_read()
    return recipe
