"""The options of `generate` and `stream`: their types, defaults and limits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

from everlite._speculative.planner import Choice
from everlite.common import checks
from everlite.common.errors import Error
from everlite.text.constraint import Constraint
from everlite.text.sampling import RANGES, Sampling

if TYPE_CHECKING:
    from everlite._api.model import Model

MAX_STOP_STRINGS, MAX_STOP_LENGTH, MAX_LOGPROBS, MAX_PRIORITY = 64, 1000, 100, 3


class Options(TypedDict, total=False):
    """Sampling options that are left out, or None, come from the checkpoint."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_stop_tokens: bool
    logprobs: int | None
    template_variables: Mapping[str, Any] | None
    json_schema: Mapping[str, Any] | None
    answer_prefix: str | None
    draft: "str | Model | None"
    priority: int


@dataclass(frozen=True)
class Settings:
    max_tokens: int | None
    sampling: Sampling
    stop_strings: list[str]
    stop_tokens: frozenset[int]
    logprobs: int | None
    template_variables: Mapping[str, Any]
    priority: int
    constraint: Constraint | None  # at its start; each answer takes a copy
    answer_prefix: str
    draft: Choice


def settings(model: "Model", max_tokens: int | None, options: Options) -> Settings:
    manifest = model._manifest
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        raise Error(f"there is no option {unknown[0]!r}; the options are {', '.join(Options.__annotations__)}")
    given: dict[str, Any] = vars(manifest.sampling) | {k: v for k, v in options.items() if v is not None}
    if not isinstance(variables := given.get("template_variables", {}), Mapping):
        raise Error("template_variables must map names to values")
    numbers: dict[str, Any] = {k: checks.number(k, given[k], *span) for k, span in RANGES.items() if k in given}
    begin_suppress_tokens = manifest.begin_suppress_tokens or []
    if given.get("answer_prefix"):  # the answer has begun already
        begin_suppress_tokens = []
    sampling = Sampling(
        top_k=checks.integer("top_k", given["top_k"], 0),
        logit_bias=_logit_bias(given.get("logit_bias", {}), manifest.vocabulary),
        seed=checks.integer("seed", given["seed"], -(2**63), 2**64 - 1) % 2**64 if "seed" in given else None,
        suppress_tokens=manifest.suppress_tokens or [],
        begin_suppress_tokens=begin_suppress_tokens,
        **numbers,
    )
    constraint = None
    if "json_schema" in given:
        banned = [token for token, bias in sampling.logit_bias.items() if bias == -math.inf]
        banned += [*sampling.suppress_tokens, *sampling.begin_suppress_tokens]
        constraint = model._schemas.compile(given["json_schema"], banned)
    static = None if given.get("ignore_stop_tokens") else manifest.static
    most = min(MAX_LOGPROBS, manifest.vocabulary)
    return Settings(
        max_tokens=None if max_tokens is None else checks.integer("max_tokens", max_tokens, 0),
        sampling=sampling,
        stop_strings=_stop_strings(given.get("stop", [])) + (static.stop_strings or [] if static else []),
        stop_tokens=frozenset(() if given.get("ignore_stop_tokens") else manifest.stop_tokens),
        logprobs=checks.integer("logprobs", given["logprobs"], 0, most) if "logprobs" in given else None,
        template_variables=variables,
        constraint=constraint,
        answer_prefix=given.get("answer_prefix", ""),
        draft=model._draft_choice(given.get("draft", "auto")),
        priority=checks.integer("priority", given.get("priority", 0), -MAX_PRIORITY, MAX_PRIORITY),
    )


def _logit_bias(bias: object, vocabulary: int) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise Error("logit_bias must map token ids to numbers")
    values = (v if v == -math.inf else checks.number("a logit bias", v, -1e30, 1e30) for v in bias.values())
    return dict(zip(checks.token_ids(list(bias), vocabulary), values, strict=True))


def _stop_strings(stop: object) -> list[str]:
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or len(stops) > MAX_STOP_STRINGS:
        raise Error(f"stop must be a string, or a list of at most {MAX_STOP_STRINGS}")
    if not all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in stops):
        raise Error(f"each stop string must have 1 to {MAX_STOP_LENGTH} characters")
    return list(stops)
