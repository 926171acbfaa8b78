"""Packs a graph, a tokenizer and a chat template as a `.litertlm` file."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from everlite import Error
from everlite.common import checks
from everlite.common.errors import extra
from everlite.foreign.containers import ROTARY_KEY, TEMPLATE_KEY
from everlite.foreign.placeholders import is_placeholder
from everlite.format.layout import CacheLayout
from everlite.format.manifest import GRAPH, TEMPLATE, TOKENIZER
from everlite.text.settings import TextSettings
from everlite.text.template import ChatTemplate
from everlite_export import _notices
from everlite_export._targets.litertlm import template
from everlite_export._targets.litertlm.graphs import PREFILLS

_TOP_P = 2  # among LiteRT-LM's types of sampler
_SAMPLING_FIELDS = ("temperature", "top_k", "top_p")
_DEFAULT_TOP_K = 40
_DEFAULT_CONTEXT = 2048
_MOST_HEADER = 15_000  # the builder lets a header of over 16 KB run into the first section


def checked_length(context: int | None, limit: int, layout: CacheLayout, settings: TextSettings) -> int:
    extra("litert_lm_builder", "litertlm")
    if not settings.stop_tokens:
        raise Error("LiteRT-LM needs a stop token, and this checkpoint has no eos_token_id")
    length = min(_DEFAULT_CONTEXT, limit)
    if context is not None:
        length = checks.integer("context", context, PREFILLS[0], limit)
    if is_placeholder(length):
        raise Error(f"LiteRT-LM takes a prime context such as {length} for a placeholder; choose {length - 1}")
    if any(length in (form.heads, form.head_size) for form in layout.forms):
        raise Error(f"a context of {length} could not be told from the cache's other axes; choose another")
    return length


def warn_of_lost_sampling(asked: Iterable[str]) -> None:
    lost = [name for name in asked if name not in _SAMPLING_FIELDS]
    if lost:
        _notices.warn(f"a .litertlm file has no place for {' or '.join(lost)}; give that when it is run")


def _set_prompt_format(metadata: Any, source: str, settings: TextSettings) -> None:
    """LiteRT-LM puts the start token before every chat, so it is named only if the template would print it."""
    tokenizer = settings.tokenizer
    original = ChatTemplate(source or None, settings.special_tokens)
    start_ids = tokenizer.encode("")[:1]
    start = tokenizer.decode(start_ids, skip_special_tokens=False)
    if start and template.opens_with(original, start):
        metadata.start_token.token_ids.ids.extend(start_ids)
    else:
        start = ""
    if not source:
        return
    stops = [tokenizer.decode([token], skip_special_tokens=False) for token in settings.stop_tokens]
    try:
        metadata.jinja_prompt_template = template.rewritten(original, start, [stop for stop in stops if stop])
    except Error as error:
        _notices.warn(f"{error}, so it is packed as it is, and LiteRT-LM may fail on it")
        special_tokens = dict(settings.special_tokens)
        if start:
            special_tokens["bos_token"] = ""
        metadata.jinja_prompt_template = template.wrapped(source, special_tokens)


def pack(folder: Path, settings: TextSettings, layout: CacheLayout | None, length: int, output: Path) -> None:
    """`folder` has the graph and the tokenizer. With no `layout`, everlite evicts by reading the kept tokens again."""
    builder = extra("litert_lm_builder", "litertlm")
    metadata = extra("litert_lm_builder.runtime.proto.llm_metadata_pb2", "litertlm").LlmMetadata(max_num_tokens=length)
    metadata.llm_model_type.generic_model.SetInParent()
    metadata.supports_thinking = False
    metadata.supports_function_calling = False
    for token in settings.stop_tokens:
        metadata.stop_tokens.add().token_ids.ids.append(token)
    if settings.suppress_tokens:
        metadata.suppress_tokens.ids.extend(settings.suppress_tokens)
    source = settings.files.get(TEMPLATE, b"").decode("utf-8-sig", "replace")
    _set_prompt_format(metadata, source, settings)
    sampling = settings.sampling
    if sampling.temperature:
        metadata.sampler_params.type = _TOP_P
        metadata.sampler_params.k = sampling.top_k or _DEFAULT_TOP_K
        metadata.sampler_params.p = sampling.top_p
        metadata.sampler_params.temperature = sampling.temperature
    (folder / "metadata.pb").write_bytes(metadata.SerializeToString())
    file = builder.LitertLmFileBuilder()
    if layout:
        rotary = json.dumps(dataclasses.asdict(layout), separators=(",", ":"))
        if len(rotary) < _MOST_HEADER:
            file.add_system_metadata(builder.Metadata(ROTARY_KEY, rotary, builder.DType.STRING))
    file.add_llm_metadata(str(folder / "metadata.pb"))
    file.add_hf_tokenizer(str(folder / TOKENIZER))
    if source:
        (folder / TEMPLATE).write_bytes(template.with_tokens(source, settings.special_tokens).encode())
        label = builder.Metadata("name", TEMPLATE_KEY, builder.DType.STRING)
        file.add_generic_binary_data(str(folder / TEMPLATE), [label])
    # For a GPU. The graph computes its angles and masks from positions, which float16 cannot hold.
    precision = builder.Metadata("prefer_activation_type", "fp32", builder.DType.STRING)
    file.add_tflite_model(str(folder / GRAPH), builder.TfLiteModelType.PREFILL_DECODE, additional_metadata=[precision])
    with output.open("wb") as stream:
        file.build(stream)
