"""The public surface of whichever everlite is imported, as lines of text.

At a release, in tests/: python -m support.surface > project/surfaces/VERSION.txt
"""

import dataclasses
import importlib
import inspect
import io
import typing
import wave

from absl import flags

import everlite
import everlite_export
from everlite_cli.main import COMMANDS
from everlite_cli.server import app, catalog, openai_chat, openai_completions
from support.paths import FIXTURES


def _public(names):
    return [name for name in names if not name.startswith("_")]


def _parameters(function):
    """Names, order and defaults, without the annotations."""
    bare = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self":
            continue
        if repr(parameter.default) == "<factory>":
            parameter = parameter.replace(default=...)
        bare.append(parameter.replace(annotation=parameter.empty))
    return str(inspect.Signature(bare))


def _function(name, function):
    yield name + _parameters(function)
    if inspect.iscoroutinefunction(function):
        yield f"{name} is a coroutine"


def _silence():
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes(bytes(3200))
    file.seek(0)
    return file


def _instances():
    """One of each class that users do not construct, since an attribute may be set only in its constructor."""
    with (
        everlite.load(FIXTURES / "format-1/bundle", threads=1) as model,
        everlite.load(FIXTURES / "format-1/speech", threads=1) as speech,
        everlite.open_audio(_silence()) as audio,
        model.stream([1], 1) as stream,
    ):
        made = [model, model.session(), model.tokenizer, stream, speech, speech.stream(), audio]
        return {type(instance): dir(instance) for instance in made}


def _class(name, kind, instances):
    if issubclass(kind, BaseException):
        for base in kind.__mro__[1:-1]:
            yield f"{name} extends {base.__name__}"
        return
    if typing.is_typeddict(kind):
        for key in kind.__annotations__:
            yield f"{name}[{key!r}]"
        return
    if kind not in instances:
        yield name + _parameters(kind)
    members = set(instances.get(kind, dir(kind)))
    if dataclasses.is_dataclass(kind):
        members.update(field.name for field in dataclasses.fields(kind))
    for member in _public(sorted(members)):
        value = getattr(kind, member, None)
        if inspect.isroutine(value):
            yield from _function(f"{name}.{member}", value)
        else:
            yield f"{name}.{member}"
    for protocol in ("enter", "aenter", "iter", "next", "aiter", "anext", "len"):
        if hasattr(kind, f"__{protocol}__"):
            yield f"{name}.__{protocol}__"


def _exported(module):
    if hasattr(module, "__all__"):
        return module.__all__
    return [name for name in _public(dir(module)) if inspect.getmodule(getattr(module, name)) is module]


def _python():
    instances = _instances()
    for module in (everlite, everlite.kv_utils, everlite_export):
        for member in _exported(module):
            name = f"{module.__name__}.{member}"
            value = getattr(module, member)
            if inspect.isfunction(value):
                yield from _function(name, value)
                continue
            yield name
            if inspect.isclass(value):
                yield from _class(name, value, instances)


def _commands():
    for name in COMMANDS:
        command = importlib.import_module(f"everlite_cli.commands.{name.replace('-', '_')}")
        values = flags.FlagValues()
        command.define(values)
        yield f"everlite {name} {command.USAGE}".strip()
        if "[" in command.USAGE:  # what may be left out may also be given
            yield f"everlite {name} {command.USAGE}".replace("[", "").replace("]", "")
        for spelling in sorted(values):
            dashes = "-" * min(len(spelling), 2)
            yield f"everlite {name} {dashes}{spelling.replace('_', '-')}={values[spelling].default!r}"


def _server():
    for route in app.build(catalog.NamedModels({}, {}), 1, "auto", [], [], None).routes:
        for method in sorted(getattr(route, "methods", ["WebSocket"])):
            yield f"{method} {route.path}"
    bodies = {"/v1/chat/completions": openai_chat.ChatBody, "/v1/completions": openai_completions.CompletionBody}
    for path, body in bodies.items():
        for field in body.model_fields:
            yield f"POST {path} takes {field}"


def surface():
    return [*_python(), *_commands(), *_server()]


if __name__ == "__main__":
    print(*surface(), sep="\n")
