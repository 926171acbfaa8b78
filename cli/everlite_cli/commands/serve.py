"""Serves models over the OpenAI API, with a chat page at /. Requests name a model as it is given here."""

import ipaddress
import os
import socket
import sys
import warnings
from contextlib import ExitStack
from typing import Any

from absl import flags

import everlite
from everlite_cli import models

USAGE = "MODEL..."


def define(values: flags.FlagValues) -> None:
    here: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_string("host", "127.0.0.1", "The address to listen on.", **here)
    flags.DEFINE_integer("port", 8080, "The port; 0 takes any free one.", 0, 65535, **here)
    flags.DEFINE_string(
        "api_key", None, "The bearer token that requests must carry. Default: EVERLITE_API_KEY.", **here
    )
    flags.DEFINE_multi_string("allow_host", None, "A name to answer to, besides localhost and addresses.", **here)
    flags.DEFINE_multi_string("cors", None, "An origin whose pages may call the server, or *.", **here)
    limit = "Most tokens in an answer whose request gives no limit."
    flags.DEFINE_integer("max_tokens", 1024, limit, lower_bound=1, short_name="n", **here)
    flags.DEFINE_integer("max_sessions", 16, "Most answers that each model writes at once.", **here)
    flags.DEFINE_integer("queue", 64, "Most requests that wait for each model; any more get a 429.", **here)
    memory = "Megabytes for each model's caches. Default: an eighth of the machine's memory."
    flags.DEFINE_integer("memory", None, memory, lower_bound=1, **here)
    models.define_draft(values)
    models.define_lookahead(values)
    models.define_loading(values)


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, UnicodeError, TypeError) as error:
        raise everlite.Error(f"cannot listen on {host} port {port} ({error}); change --host or --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; each token is a packet
    return listener


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    try:
        import python_multipart  # noqa: F401
        import uvicorn
        import websockets  # noqa: F401

        from everlite_cli.server import app, realtime
    except ImportError as error:
        raise everlite.Error(
            f"the server needs {error.name}; in everlite's folder, run: pip install '.[serve]'"
        ) from None
    if values.api_key == "":
        raise everlite.Error("--api-key is empty; give a key, or leave the flag out")
    api_key = values.api_key or os.environ.get("EVERLITE_API_KEY")
    limits = {
        "memory": values.memory and values.memory * 10**6,
        "max_sessions": values.max_sessions,
        "queue": values.queue,
    }
    warnings.simplefilter("ignore", everlite.ContextWarning)  # a long history is a chat's normal state
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(values.host, values.port))
        loaded: dict[str, everlite.Model | everlite.SpeechModel] = {}
        draft = models.draft(values, stack)
        for name in dict.fromkeys(arguments):
            bundle = models.resolve(name, values.tokenizer, values.revision)
            if everlite.describe_bundle(bundle).kind == "speech":
                speech = everlite.load(bundle, lookahead=values.lookahead, threads=values.threads)
                loaded[name] = stack.enter_context(speech)
                speech.prepare()
            else:
                loaded[name] = model = stack.enter_context(models.load(name, values, **limits))
                model.generate([0], 0, draft=draft)  # refuses a draft that the model cannot use
        origins = [origin.rstrip("/") for origin in values.cors or []]
        hosts = [values.host, *(values.allow_host or [])]
        application = app.build(loaded, values.max_tokens, draft, hosts, origins, api_key)
        address, port = listener.getsockname()[:2]
        if not api_key and not ipaddress.ip_address(address).is_loopback:
            print("everlite: warning: other machines can reach this server, and it has no --api-key", file=sys.stderr)
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        print(f"Serving {', '.join(loaded)} at {url}/v1, with a chat page at {url}/", file=sys.stderr, flush=True)
        level = "info" if values.verbose else "warning"
        config = uvicorn.Config(
            application,
            log_level=level,
            ws_max_size=realtime.MAX_MESSAGE_BYTES,
            lifespan="off",
            timeout_graceful_shutdown=2,
        )
        uvicorn.Server(config).run([listener])
