"""Serves models over OpenAI's and Anthropic's APIs, with a chat page at /.

With no MODEL it serves all that are installed, and loads each on demand. A lone MODEL answers to any name.
"""

import ipaddress
import math
import os
import socket
import sys
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from absl import flags

import everlite
from everlite.common import home, machine, names
from everlite_cli import models

if TYPE_CHECKING:  # the server's own modules need the serve extra
    from everlite_cli.server.catalog import Catalog

USAGE = "[MODEL...]"
_STORE_SHARE = 16  # one part in this many of each text model's memory is for stored responses
_TOTAL_BUDGETS = 6  # all loaded models may take this many default budgets, which are eighths of the machine's memory

AnyModel = everlite.Model | everlite.SpeechModel | everlite.EmbeddingModel
Draft = str | everlite.Model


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
    total = "With no MODEL: megabytes for all loaded models, with their --memory. Default: 3/4 of the machine's memory."
    flags.DEFINE_integer("total_memory", None, total, lower_bound=1, **here)
    idle = "With no MODEL: seconds for which an idle model stays loaded; -1 is no limit."
    flags.DEFINE_integer("unload_after", 300, idle, lower_bound=-1, **here)
    flags.DEFINE_bool("quiet", False, "Log no requests.", short_name="q", **here)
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


def _aliases(given: list[str], served: list[str]) -> dict[str, str]:
    aliases = {}
    for text in given:
        alias, _, name = text.partition("=")
        if not alias or alias in served or (name and name not in served):
            raise everlite.Error(f"--alias takes a new NAME or NAME=MODEL, of {', '.join(served)}; not {text!r:.80}")
        aliases[alias] = name or served[0]
    return aliases


def _installed_aliases(given: list[str]) -> dict[str, str]:
    installed = {folder: name for name, folder in home.model_folders().items()}
    aliases = {}
    for text in given:
        alias, _, name = text.partition("=")
        folder = names.find_installed(name)
        if not alias or not folder or names.installed_variants(alias):
            raise everlite.Error(f"--alias takes NAME=MODEL, a new name and one from `everlite list`; not {text!r:.80}")
        aliases[alias] = installed[folder]
    return aliases


def _store_bytes(values: flags.FlagValues) -> int:
    return _memory(values) // _STORE_SHARE


def _cache_bytes(values: flags.FlagValues) -> int:
    return _memory(values) - _store_bytes(values)


def _memory(values: flags.FlagValues) -> int:
    return int(values.memory * 10**6) if values.memory else machine.default_budget()


def _load(name: str, values: flags.FlagValues, draft: Draft, caps_context: bool = False) -> AnyModel:
    """With `caps_context`, a text model whose limit is below --context gets that limit, as other kinds always do."""
    bundle = models.resolve(name, values.tokenizer, values.revision, values.device)
    info = everlite.describe_bundle(bundle)
    context = values.context
    if context and (caps_context or info.kind != "text"):
        context = min(context, info.max_context)
    limits = {"max_sessions": values.max_sessions, "queue": values.queue}
    if info.kind == "embedding":  # on the CPU
        return models.load_embedding(bundle, context=context or None, threads=values.threads, **limits)
    with ExitStack() as on_failure:
        model: AnyModel
        if info.kind == "speech":  # always on the CPU
            model = on_failure.enter_context(everlite.load(bundle, lookahead=values.lookahead, threads=values.threads))
            model.prepare()
        else:
            memory = _cache_bytes(values)
            if context is None:
                context = everlite.fitting_context(bundle, memory, values.device)
            model = on_failure.enter_context(models.load(name, values, context=context, memory=memory, **limits))
            model.generate([0], 0, draft=draft)  # refuses a draft that the model cannot use
        on_failure.pop_all()
    return model


def _named_models(values: flags.FlagValues, given: list[str], draft: Draft, stack: ExitStack) -> "Catalog":
    from everlite_cli.server import catalog

    aliases = _aliases(values.alias or [], given)
    loaded = {}
    for name in dict.fromkeys(given):
        loaded[name] = _load(name, values, draft)
        stack.callback(loaded[name].close)
    return catalog.NamedModels(loaded, aliases)


def _installed_models(values: flags.FlagValues, draft: Draft, stack: ExitStack) -> "Catalog":
    from everlite_cli.server import catalog, pool

    for name in ("checkpoint", "tokenizer", "revision"):
        if values[name].present:
            raise everlite.Error(f"--{name} is about one model; name that model")
    aliases = _installed_aliases(values.alias or [])
    limits = pool.Limits(
        idle_seconds=math.inf if values.unload_after < 0 else values.unload_after,
        total_bytes=values.total_memory * 10**6 if values.total_memory else _TOTAL_BUDGETS * machine.default_budget(),
        cache_bytes=_cache_bytes(values),
    )
    loading = pool.Pool(lambda folder: _load(str(folder), values, draft, caps_context=True), limits)
    stack.callback(loading.close)
    return catalog.InstalledModels(loading, aliases)


def _announce(listener: socket.socket, loaded: Mapping[str, AnyModel], has_key: bool) -> None:
    address, port = listener.getsockname()[:2]
    if not has_key and not ipaddress.ip_address(address).is_loopback:
        print("everlite: warning: other machines can reach this server, and it has no --api-key", file=sys.stderr)
    if ":" in address:
        address = f"[{address}]"
    url = f"http://{address}:{port}"
    lines = [f"Serving {', '.join(loaded) or 'all installed models'} at {url}/v1, with a chat page at {url}/"]
    for name, model in loaded.items():
        if isinstance(model, everlite.Model):
            lines.append(f"{name} has a context of {model.context} tokens")
    if not loaded and not everlite.list_bundles():
        lines.append(f"{home.home()} has none yet. `everlite export MODEL` adds one, with no restart.")
    print("\n".join(lines), file=sys.stderr, flush=True)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    try:
        import python_multipart  # noqa: F401
        import websockets  # noqa: F401

        from everlite_cli.server import app, deadlines, running, stderr
    except ImportError as error:
        raise everlite.Error(
            f"the server needs {error.name}; in everlite's folder, run: pip install '.[serve]'"
        ) from None
    if values.api_key == "":
        raise everlite.Error("--api-key is empty; give a key, or leave the flag out")
    api_key = values.api_key or os.environ.get("EVERLITE_API_KEY")
    warnings.simplefilter("ignore", everlite.ContextWarning)  # each reply and the log tell what was forgotten
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(values.host, values.port))
        draft = models.draft(values, stack)
        if arguments:
            catalog = _named_models(values, arguments, draft, stack)
            stores = sum(isinstance(model, everlite.Model) for model in catalog.loaded.values())
        else:
            catalog = _installed_models(values, draft, stack)
            stores = 1
        origins = [origin.rstrip("/") for origin in values.cors or []]
        hosts = [values.host, *(values.allow_host or [])]
        stopping = deadlines.Stopping()
        application = app.build(
            catalog,
            values.max_tokens,
            draft,
            hosts,
            origins,
            api_key,
            store_bytes=stores * _store_bytes(values),
            stopping=stopping,
            logs=not values.quiet,
        )
        stderr.never_block()
        _announce(listener, catalog.loaded, has_key=bool(api_key))
        running.run(application, listener, stopping)
