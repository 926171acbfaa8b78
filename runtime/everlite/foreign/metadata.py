"""Reads a container's protocol buffers: LiteRT-LM's, and MediaPipe's `LlmParameters`. Errors speak of it as "it"."""

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from everlite.common.errors import Error, extra
from everlite.foreign.containers import Metadata
from everlite.format.manifest import SamplingDefaults

Token = str | list[int]  # its text, or its ids

_GREEDY = 3
_BYTES_TO_UNICODE = 1
_LOCAL_CACHES = (3, 4)  # the types of a sliding layer's keys and values
_BIDIRECTIONAL = 2  # among the types of mask. The one for vision is causal wherever there is no image
# The fields of MediaPipe's messages that we read, as name: (number, type). Its package is too large to depend on.
_MEDIAPIPE = {
    "PromptTemplate": {"session_prefix": (1, "string"), "prefix": (2, "string"), "suffix": (3, "string")},
    "PromptTemplates": {"user": (1, "PromptTemplate"), "model": (2, "PromptTemplate"), "system": (3, "PromptTemplate")},
    "LlmParameters": {
        "start_token_id": (4, "int32"),
        "stop_tokens": (5, "repeated string"),
        "start_token": (6, "string"),
        "normalizations": (7, "repeated int32"),
        "prompt_template": (8, "PromptTemplate"),
        "user_role_token": (11, "string"),
        "system_role_token": (12, "string"),
        "model_role_token": (13, "string"),
        "end_role_token": (14, "string"),
        "prompt_templates": (17, "PromptTemplates"),
    },
}


@dataclass
class Declared:
    """What either kind of metadata says about text."""

    start: Token = ""
    stops: list[Token] = field(default_factory=list)
    template: str | None = None
    sampling: SamplingDefaults = field(default_factory=SamplingDefaults)
    suppress_tokens: list[int] = field(default_factory=list)
    maps_bytes: bool = False  # the tokenizer's pieces spell bytes with GPT-2's alphabet
    pad: Token = ""


@dataclass
class DeclaredCaches:
    """What an `ExecutorMetadata` says."""

    token_axes: dict[str, int] = field(default_factory=dict)  # by the name of each cache
    local: list[str] = field(default_factory=list)  # the names of the sliding layers' caches
    window: int = 0


def _litert_lm_type(module: str, name: str) -> Any:
    return getattr(extra(f"litert_lm_builder.runtime.proto.{module}_pb2", "litertlm"), name)


@functools.cache
def _llm_parameters_type() -> Any:
    descriptors = extra("google.protobuf.descriptor_pb2", "litertlm")
    file = descriptors.FileDescriptorProto(name="mediapipe.proto", syntax="proto3")
    for message_name, fields in _MEDIAPIPE.items():
        message = file.message_type.add(name=message_name)
        for name, (number, kind) in fields.items():
            added = message.field.add(name=name, number=number, label="LABEL_OPTIONAL")
            if kind.startswith("repeated "):
                added.label = added.LABEL_REPEATED
            if kind in _MEDIAPIPE:
                added.type_name = kind
            else:
                added.type = getattr(added, "TYPE_" + kind.removeprefix("repeated ").upper())
            if name == "start_token_id":  # in a oneof, so that id 0 differs from none
                message.oneof_decl.add(name="start")
                added.oneof_index = 0
    return extra("google.protobuf.message_factory", "litertlm").GetMessages([file])["LlmParameters"]


def _parsed(message_type: Any, data: bytes) -> Any:
    """None if it is not such a message. A parser skips unknown fields, so one with no others is not."""
    try:
        message = message_type.FromString(data)
    except (extra("google.protobuf.message", "litertlm").DecodeError, UnicodeDecodeError):
        return None
    if not message.ListFields():
        return None
    return message


def _unreadable(name: str) -> Error:
    return Error(f"its metadata is damaged, or is not {name}; download it again")


def _affix_template(affixes: Mapping[str, tuple[str, str]], opening: str = "") -> str:
    """`affixes` has each role's prefix and suffix."""
    return (
        f"{{% set affixes = {json.dumps(affixes, ensure_ascii=False)} %}}"
        f"{{{{ {json.dumps(opening, ensure_ascii=False)} }}}}"
        "{% for m in messages %}{{ affixes[m.role] | join(m.content) }}{% endfor %}"
        "{% if add_generation_prompt %}{{ affixes.assistant[0] }}{% endif %}"
    )


def _by_role(templates: Any) -> dict[str, tuple[str, str]]:
    roles = {"user": templates.user, "assistant": templates.model, "system": templates.system}
    return {role: (part.prefix, part.suffix) for role, part in roles.items()}


def _from_llm_metadata(message: Any) -> Declared:
    tokens = [token.token_str or list(token.token_ids.ids) for token in (message.start_token, *message.stop_tokens)]
    declared = Declared(tokens[0], tokens[1:], message.jinja_prompt_template or None)
    if not declared.template and message.HasField("prompt_templates"):
        declared.template = _affix_template(_by_role(message.prompt_templates))
    declared.pad = message.pad_token.token_str or list(message.pad_token.token_ids.ids)
    declared.suppress_tokens = list(message.suppress_tokens.ids)
    given = message.sampler_params
    if given.type != _GREEDY and given.k != 1 and 0 < given.temperature < 100:
        top_p = given.p if 0 < given.p <= 1 else 1.0
        declared.sampling = SamplingDefaults(given.temperature, max(given.k, 0), top_p)
    return declared


def _end_of_answer(after_question: str, stops: list[str]) -> str:
    """For a file that does not say: an answer ends as a question does, if that is with a stop token."""
    for stop in stops:
        found = re.match(rf"\s*{re.escape(stop)}\n?", after_question)
        if found:
            return found[0]
    return stops[0]


def _mediapipe_template(message: Any) -> str | None:
    """Bundlers have written the markup in three ways, and some write more than one."""
    affixes = _by_role(message.prompt_templates)
    single = message.prompt_template  # its suffix also opens the answer
    if not any(affixes["user"] + affixes["assistant"]):
        if single.prefix or single.suffix:
            affixes["user"] = (single.prefix, single.suffix)
        elif message.user_role_token or message.model_role_token:
            affixes["user"] = (message.user_role_token, message.end_role_token)
            affixes["assistant"] = (message.model_role_token, message.end_role_token)
            if message.system_role_token:
                affixes["system"] = (message.system_role_token, message.end_role_token)
        elif not single.session_prefix:
            return None
    prefix, suffix = affixes["assistant"]
    affixes["assistant"] = (prefix, suffix or _end_of_answer(affixes["user"][1], list(message.stop_tokens)))
    return _affix_template(affixes, single.session_prefix)


def _from_llm_parameters(message: Any) -> Declared:
    declared = Declared(message.start_token, list(message.stop_tokens), _mediapipe_template(message))
    if message.HasField("start_token_id"):
        declared.start = [message.start_token_id]
    unknown = set(message.normalizations) - {0, _BYTES_TO_UNICODE}
    if unknown:
        raise Error(f"its metadata asks for text normalization {min(unknown)}, which is not supported")
    declared.maps_bytes = _BYTES_TO_UNICODE in message.normalizations
    return declared


def read_declared(metadata: Metadata) -> Declared:
    """A `.task` may hold either message. Stop tokens tell them apart: each has them where the other has a number."""
    if metadata.parameters:
        message = _parsed(_llm_parameters_type(), metadata.parameters)
        if message and message.stop_tokens:
            return _from_llm_parameters(message)
        message = _parsed(_litert_lm_type("llm_metadata", "LlmMetadata"), metadata.parameters)
        if message and message.stop_tokens:
            return _from_llm_metadata(message)
        raise _unreadable("an LlmParameters with stop tokens")
    if not metadata.llm:
        return Declared()
    message = _parsed(_litert_lm_type("llm_metadata", "LlmMetadata"), metadata.llm)
    if not message:
        raise _unreadable("an LlmMetadata")
    declared = _from_llm_metadata(message)
    declared.template = metadata.template or declared.template
    return declared


def read_caches(metadata: Metadata) -> DeclaredCaches:
    if not metadata.executor:
        return DeclaredCaches()
    message = _parsed(_litert_lm_type("executor_metadata", "ExecutorMetadata"), metadata.executor)
    if not message:
        raise _unreadable("an ExecutorMetadata")
    buffers = message.llm_executor_metadata.state_buffers
    masks = message.llm_executor_metadata.attention_mask_settings
    if _BIDIRECTIONAL in (masks.attention_mask_type, masks.local_attention_mask_type):
        raise Error("its attention is bidirectional, which is not supported")
    return DeclaredCaches(
        token_axes={buffer.decode_input_name: buffer.sequence_axis for buffer in buffers},
        local=[buffer.decode_input_name for buffer in buffers if buffer.type in _LOCAL_CACHES],
        window=masks.sliding_window_size,
    )
