"""Serves models over OpenAI's and Anthropic's APIs, with a chat page at /. One model answers to any name."""

import ipaddress
import os
import socket
import sys
import warnings
from contextlib import ExitStack
from typing import Any

from absl import flags

import everlite
from everlite.common import machine
from everlite_cli import models

USAGE = "MODEL..."
_STORE_SHARE = 16  # one part in this many of each text model's memory is for stored responses


def define(values: flags.FlagValues) -> None:
    here: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_string("host", "127.0.0.1", "The address to listen on.", **here)
    flags.DEFINE_integer("port", 8080, "The port; 0 takes any free one.", 0, 65535, **here)
    flags.DEFINE_string(
        "api_key", None, "The bearer token that requests must carry. Default: EVERLITE_API_KEY.", **here
    )
    flags.DEFINE_multi_string("allow_host", None, "A name to answer to, besides localhost and addresses.", **here)
    flags.DEFINE_multi_string("cors", None, "An origin whose pages may call the server, or *.", **here)
    flags.DEFINE_multi_string("alias", None, "Another name for a model: NAME=MODEL, or NAME for the first.", **here)
    limit = "Most tokens in an answer whose request gives no limit."
    flags.DEFINE_integer("max_tokens", 1024, limit, lower_bound=1, short_name="n", **here)
    flags.DEFINE_integer("max_sessions", 16, "Most answers at once in a model (continuous batching).", **here)
    flags.DEFINE_integer("queue", 64, "Most requests that wait for each model; any more get a 429.", **here)
    memory = "Megabytes for each model's KV caches and stored responses. Default: an eighth of the machine's memory."
    flags.DEFINE_integer("memory", None, memory, lower_bound=1, **here)
    models.define_draft(values)
    models.define_lookahead(values)
    models.define_loading(values)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, UnicodeError, TypeError) as error:
        raise everlite.Error(f"cannot listen on {host} port {port} ({error}); change --host or --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; each token is a packet
    return listener


def _aliases(given: list[str], names: list[str]) -> dict[str, str]:
    aliases = {}
    for text in given:
        alias, _, name = text.partition("=")
        if not alias or alias in names or (name and name not in names):
            raise everlite.Error(f"--alias takes a new NAME or NAME=MODEL, of {', '.join(names)}; not {text!r:.80}")
        aliases[alias] = name or names[0]
    return aliases


def _memory(values: flags.FlagValues) -> int:
    return int(values.memory * 10**6) if values.memory else machine.default_budget()


def _load(
    name: str, values: flags.FlagValues, draft: str | everlite.Model, stack: ExitStack
) -> everlite.Model | everlite.SpeechModel | everlite.EmbeddingModel:
    """The model lives as long as `stack`."""
    bundle = models.resolve(name, values.tokenizer, values.revision, values.device)
    info = everlite.describe_bundle(bundle)
    if info.kind == "embedding":  # on the CPU; --context may be meant for a text model beside it
        settings = {name: values[name].value for name in ("threads", "max_sessions", "queue")}
        context = values.context and min(values.context, info.max_context)
        return stack.enter_context(models.load_embedding(bundle, context=context, **settings))
    if info.kind == "speech":  # always on the CPU
        speech = stack.enter_context(everlite.load(bundle, lookahead=values.lookahead, threads=values.threads))
        speech.prepare()
        return speech
    memory = _memory(values)
    limits = {"max_sessions": values.max_sessions, "queue": values.queue, "memory": memory - memory // _STORE_SHARE}
    model = stack.enter_context(models.load(name, values, **limits))
    model.generate([0], 0, draft=draft)  # refuses a draft that the model cannot use
    return model


def _announce(listener: socket.socket, names: list[str], has_key: bool) -> None:
    address, port = listener.getsockname()[:2]
    if not has_key and not ipaddress.ip_address(address).is_loopback:
        print("everlite: warning: other machines can reach this server, and it has no --api-key", file=sys.stderr)
    if ":" in address:
        address = f"[{address}]"
    url = f"http://{address}:{port}"
    print(f"Serving {', '.join(names)} at {url}/v1, with a chat page at {url}/", file=sys.stderr, flush=True)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    try:
        import python_multipart  # noqa: F401
        import websockets  # noqa: F401

        from everlite_cli.server import app, deadlines, running
    except ImportError as error:
        raise everlite.Error(
            f"the server needs {error.name}; in everlite's folder, run: pip install '.[serve]'"
        ) from None
    if values.api_key == "":
        raise everlite.Error("--api-key is empty; give a key, or leave the flag out")
    api_key = values.api_key or os.environ.get("EVERLITE_API_KEY")
    aliases = _aliases(values.alias or [], arguments)
    warnings.simplefilter("ignore", everlite.ContextWarning)  # a long history is a chat's normal state
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(values.host, values.port))
        draft = models.draft(values, stack)
        loaded = {name: _load(name, values, draft, stack) for name in dict.fromkeys(arguments)}
        origins = [origin.rstrip("/") for origin in values.cors or []]
        hosts = [values.host, *(values.allow_host or [])]
        text_models = sum(isinstance(model, everlite.Model) for model in loaded.values())
        stopping = deadlines.Stopping()
        application = app.build(
            loaded,
            values.max_tokens,
            draft,
            hosts,
            origins,
            api_key,
            aliases=aliases,
            store_bytes=text_models * (_memory(values) // _STORE_SHARE),
            stopping=stopping,
        )
        _announce(listener, list(loaded), has_key=bool(api_key))
        running.run(application, listener, stopping, values.verbose)
