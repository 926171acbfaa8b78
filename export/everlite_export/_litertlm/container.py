"""Packs a graph, a tokenizer and a chat template as a `.litertlm` file."""

import dataclasses
import json
import math
from pathlib import Path

from everlite import Error, _checks
from everlite._errors import extra
from everlite._foreign.containers import ROTARY_KEY
from everlite._store.layout import CacheLayout
from everlite._store.manifest import GRAPH, TEMPLATE, TOKENIZER
from everlite._text.settings import TextSettings
from everlite_export._litertlm.graphs import PREFILLS

_TOP_P, _DEFAULT_TOP_K = 2, 40
_MOST_HEADER = 15_000  # the builder lets a header of over 16 KB run into the first section
# LiteRT-LM hands a template each content as a list of parts, and a checkpoint's template expects text.
_AS_TEXT = (
    "{%- set _text = namespace(messages=[]) -%}{%- for m in messages -%}"
    "{%- set _content = m.content if m.content is string else (m.content or []) | map(attribute='text') | join('') -%}"
    "{%- set _text.messages = _text.messages + [dict(m, content=_content)] -%}"
    "{%- endfor -%}{%- set messages = _text.messages -%}"
)


def checked_length(context: int | None, limit: int, layout: CacheLayout, settings: TextSettings) -> int:
    extra("litert_lm_builder", "litertlm")
    if not settings.stop_tokens:
        raise Error("LiteRT-LM needs a stop token, and this checkpoint has no eos_token_id")
    length = min(2048, limit) if context is None else _checks.integer("context", context, PREFILLS[0], limit)
    if all(length % divisor for divisor in range(2, math.isqrt(length) + 1)):
        raise Error(f"LiteRT-LM takes a prime context such as {length} for a placeholder; choose {length - 1}")
    if length in (layout.heads, layout.head_size):
        raise Error(f"a context of {length} could not be told from the cache's other axes; choose another")
    return length


def pack(folder: Path, settings: TextSettings, layout: CacheLayout, length: int, output: Path) -> None:
    """`folder` has the graph and the tokenizer."""
    builder = extra("litert_lm_builder", "litertlm")
    metadata = extra("litert_lm_builder.runtime.proto.llm_metadata_pb2", "litertlm").LlmMetadata(max_num_tokens=length)
    metadata.llm_model_type.generic_model.SetInParent()
    metadata.supports_thinking = metadata.supports_function_calling = False
    for token in settings.stop_tokens:
        metadata.stop_tokens.add().token_ids.ids.append(token)
    variables, source = dict(settings.special_tokens), settings.files.get(TEMPLATE, b"").decode(errors="replace")
    if start := settings.tokenizer.encode("")[:1]:  # the runtime puts it first, so the template must not
        metadata.start_token.token_ids.ids.extend(start)
        variables["bos_token"] = ""
    if source:
        names = "".join(
            f"{{%- set {n} = {json.dumps(v)} -%}}" for n, v in variables.items() if n in source and n.isidentifier()
        )
        metadata.jinja_prompt_template = f"{names}{_AS_TEXT}{{{{- '' }}}}{source}"
    if (sampling := settings.sampling).temperature:
        given = metadata.sampler_params
        given.type, given.k, given.p = _TOP_P, sampling.top_k or _DEFAULT_TOP_K, sampling.top_p
        given.temperature = sampling.temperature
    (folder / "metadata.pb").write_bytes(metadata.SerializeToString())
    file, rotary = builder.LitertLmFileBuilder(), json.dumps(dataclasses.asdict(layout), separators=(",", ":"))
    if len(rotary) < _MOST_HEADER:  # without it, everlite evicts by reading the kept tokens again
        file.add_system_metadata(builder.Metadata(ROTARY_KEY, rotary, builder.DType.STRING))
    file.add_llm_metadata(str(folder / "metadata.pb"))
    file.add_hf_tokenizer(str(folder / TOKENIZER))
    file.add_tflite_model(str(folder / GRAPH), builder.TfLiteModelType.PREFILL_DECODE)
    with output.open("wb") as stream:
        file.build(stream)
