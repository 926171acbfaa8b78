"""The options of `generate` and `stream`: their types, defaults and limits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

import everlite
from everlite._api.engine import Engine, HasEngine
from everlite._chat.forms import relaxed_schema
from everlite._chat.tools import Offer, checked_offer
from everlite._tasks.generate import Settings
from everlite.common import checks
from everlite.common.errors import Error
from everlite.format.manifest import Manifest
from everlite.text.sampling import RANGES, Sampling

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1000  # characters
MAX_LOGPROBS = 100
MAX_PRIORITY = 3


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
    draft: "str | everlite.Model | None"
    priority: int
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | None
    allowed_tools: Sequence[str] | None
    parallel_tool_calls: bool | None
    separate_reasoning: bool | None
    strict_schema: bool | None


@dataclass(frozen=True)
class Choices:
    """The options, checked."""

    settings: Settings  # with no constraint and no reader, which depend on the prompt
    schema: Mapping[str, Any] | None
    offer: Offer | None  # if reasoning and calls are to be told from the text

    @property
    def banned(self) -> list[int]:
        """The tokens that the sampler may refuse."""
        sampling = self.settings.sampling
        biased = [token for token, bias in sampling.logit_bias.items() if bias == -math.inf]
        return [*biased, *sampling.suppress_tokens, *sampling.begin_suppress_tokens]


def checked(engine: Engine, max_tokens: int | None, options: Options) -> Choices:
    manifest = engine.manifest
    unknown = sorted(options.keys() - Options.__annotations__.keys())
    if unknown:
        raise Error(f"there is no option {unknown[0]!r}; the options are {', '.join(Options.__annotations__)}")
    given: dict[str, Any] = vars(manifest.sampling) | {k: v for k, v in options.items() if v is not None}
    variables = given.get("template_variables", {})
    if not isinstance(variables, Mapping):
        raise Error("template_variables must map names to values")
    if max_tokens is not None:
        max_tokens = checks.integer("max_tokens", max_tokens, 0)
    logprobs = None
    if "logprobs" in given:
        logprobs = checks.integer("logprobs", given["logprobs"], 0, min(MAX_LOGPROBS, manifest.vocabulary))
    stop_strings = _stop_strings(given.get("stop", []))
    stop_tokens = []
    if not given.get("ignore_stop_tokens"):
        stop_tokens = manifest.stop_tokens
        if manifest.static:
            stop_strings += manifest.static.stop_strings or []
    settings = Settings(
        max_tokens=max_tokens,
        sampling=_sampling(manifest, given),
        stop_strings=stop_strings,
        stop_tokens=frozenset(stop_tokens),
        logprobs=logprobs,
        template_variables=variables,
        constraint=None,
        answer_prefix=given.get("answer_prefix", ""),
        draft=engine.draft_choice(HasEngine.unwrapped(given.get("draft", "auto"))),
        priority=checks.integer("priority", given.get("priority", 0), -MAX_PRIORITY, MAX_PRIORITY),
    )
    schema = given.get("json_schema")
    if schema is not None and not given.get("strict_schema", True):
        schema = relaxed_schema(schema)
    return Choices(settings, schema, _offer(given))


def _offer(given: Mapping[str, Any]) -> Offer | None:
    if "tools" not in given and "tool_choice" not in given and not given.get("separate_reasoning"):
        return None
    parallel = bool(given.get("parallel_tool_calls", True))
    return checked_offer(given.get("tools", []), given.get("tool_choice", "auto"), given.get("allowed_tools"), parallel)


def _sampling(manifest: Manifest, given: Mapping[str, Any]) -> Sampling:
    numbers: dict[str, Any] = {k: checks.number(k, given[k], *span) for k, span in RANGES.items() if k in given}
    seed = None
    if "seed" in given:
        seed = checks.integer("seed", given["seed"], -(2**63), 2**64 - 1) % 2**64
    begin_suppress_tokens = manifest.begin_suppress_tokens or []
    if given.get("answer_prefix"):  # the answer has begun already
        begin_suppress_tokens = []
    return Sampling(
        top_k=checks.integer("top_k", given["top_k"], 0),
        logit_bias=_logit_bias(given.get("logit_bias", {}), manifest.vocabulary),
        seed=seed,
        suppress_tokens=manifest.suppress_tokens or [],
        begin_suppress_tokens=begin_suppress_tokens,
        **numbers,
    )


def _logit_bias(bias: object, vocabulary: int) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise Error("logit_bias must map token ids to numbers")
    return dict(zip(checks.token_ids(list(bias), vocabulary), map(_bias_value, bias.values()), strict=True))


def _bias_value(value: object) -> float:
    if isinstance(value, float | np.floating) and value == -math.inf:
        return -math.inf
    return checks.number("a logit bias", value, -1e30, 1e30)


def _stop_strings(stop: object) -> list[str]:
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or len(stops) > MAX_STOP_STRINGS:
        raise Error(f"stop must be a string, or a list of at most {MAX_STOP_STRINGS}")
    if not all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in stops):
        raise Error(f"each stop string must have 1 to {MAX_STOP_LENGTH} characters")
    return list(stops)
