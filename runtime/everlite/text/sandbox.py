"""Jinja's sandbox, with limits on time and memory, since a template is a stranger's program.

Whatever a template builds is charged to a budget. An operation whose result can dwarf its operands is charged before it
runs, or is not offered at all.
"""

import functools
import json
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jinja2.sandbox
import jinja2.utils
import jinja2.visitor
from jinja2 import nodes

_SECONDS, _CHARACTERS, _TIMES_INPUT = 3, 4 << 20, 32
_MOST_SOURCE, _MOST_PAIRS, _LARGEST_NUMBER = 256 << 10, 10**9, 1 << 64
_FILTERS = """abs attr capitalize count d default dictsort e escape first float format indent int items join last length
    list lower map max min reject rejectattr replace reverse safe select selectattr sort string title trim unique
    upper"""
_METHODS = re.compile(
    r"is\w+|[lr]?(strip|split|find|index|partition)|(starts|ends)with|remove(pre|suf)fix|splitlines|count|lower|upper"
    r"|title|capitalize|casefold|replace|join|format"
)
_WIDE_FIELD = re.compile(r"%[^a-z%]*(\d{4}|\*)|%\(|:[^{}]*(\d{4}[^{}]*\}|\{)")


class _Budget:
    def __init__(self, inputs: object) -> None:
        self._weights: dict[int, tuple[object, int]] = {}  # holds each value, so that its id is not reused
        self._deadline = float("inf")
        self.left = _CHARACTERS + _TIMES_INPUT * (size := self.weight(inputs))
        self._deadline = time.thread_time() + _SECONDS * (1 + size / _CHARACTERS)

    def spend(self, amount: int) -> None:
        self.left -= max(amount, 0)
        if self.left < 0:
            raise OverflowError("it builds too much text")
        if time.thread_time() > self._deadline:
            raise TimeoutError(f"it runs for more than {_SECONDS} seconds")

    def weight(self, value: object) -> int:
        """About the length of its text."""
        if isinstance(value, str):
            return len(value) + 1
        if id(value) not in self._weights:
            if not isinstance(value, Collection) or isinstance(value, jinja2.Undefined):
                return 8
            parts = [*value, *value.values()] if isinstance(value, Mapping) else value
            self._weights[id(value)] = value, 8 + sum(map(self.weight, parts))
        return self._weights[id(value)][1]

    def made(self, value: Any) -> Any:
        """Charges a result. The containers inside it exist already, and count only when they are printed or copied."""
        if isinstance(value, Iterator):  # run now, since what it holds could not be weighed later
            items = self.made(list(value))
            value = iter(items)
            self._weights[id(value)] = value, self.weight(items)
        elif isinstance(value, list | tuple | dict | range):
            self.spend(sum(len(item) + 8 if isinstance(item, str) else 8 for item in value))
            self.spend(self.left + 1 if self.weight(value) > self.left else 0)
        elif isinstance(value, int) and abs(value) > _LARGEST_NUMBER:
            raise OverflowError("it makes too large a number")
        else:
            self.spend(len(value) if isinstance(value, str) else 0)
        return value

    def foresee(self, name: str, subject: Any, others: list[Any]) -> None:
        """Charges for what an operation may add to its operands."""
        size, extra = self.weight(subject), sum(map(self.weight, others))
        if name == "replace":
            self.spend(max((str(subject).count(str(other)) for other in others), default=0) * extra)
        elif name == "join":
            self.spend(extra * (len(subject) if isinstance(subject, Collection) else size))
        elif name == "indent":
            self.spend(len(str(subject).splitlines()) * max([extra, *(n for n in others if isinstance(n, int))]))
        elif name == "format":
            if _WIDE_FIELD.search(text := str(subject)):
                raise OverflowError("it formats too wide a field")
            self.spend((text.count("%") + text.count("{")) * (extra + 1000))
        elif isinstance(subject, str) and size * extra > _MOST_PAIRS:
            raise OverflowError("it searches too much text")


_budget: ContextVar[_Budget] = ContextVar("budget")


@contextmanager
def limited(inputs: object) -> Iterator[None]:
    """Compiling and rendering happen inside this. The limits grow with the size of the inputs."""
    token = _budget.set(_Budget(inputs))
    try:
        yield
    finally:
        _budget.reset(token)


def _copied(value: Any) -> Any:
    (budget := _budget.get()).spend(budget.weight(value))
    return value


def _timed(value: Any) -> Any:
    _budget.get().spend(0)
    return value


def _filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja puts its context before the subject

    @functools.wraps(function)
    def charged(*arguments: Any, **named: Any) -> Any:
        (budget := _budget.get()).foresee(name, arguments[first], [*arguments[first + 1 :], *named.values()])
        return budget.made(function(*arguments, **named))

    return charged


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML and sorts the keys."""
    if indent is not None and (not isinstance(indent, int) or indent > 64):
        raise OverflowError("it indents too far")
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return "".join(map(_copied, encoder.iterencode(value)))


class _Namespace(jinja2.utils.Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # it can change, so it cannot be weighed


class _Metering(jinja2.visitor.NodeTransformer):
    """Adds the charges for which the sandbox has no hook."""

    def generic_visit(self, node: nodes.Node, *_: Any, **__: Any) -> nodes.Node:
        def through(name: str, value: nodes.Expr) -> nodes.Expr:
            return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)

        node = super().generic_visit(node)
        match node:
            case nodes.Output() | nodes.Concat():
                node.nodes = [through("_copied", part) for part in node.nodes]
            case nodes.For():
                node.test = through("_timed", node.test or nodes.Const(True))  # type: ignore[arg-type]
                node.body.insert(0, nodes.ExprStmt(through("_timed", nodes.Name("_", "load"))))
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Getitem(arg=nodes.Slice()):
                return through("_made", node)
            case nodes.Compare() | nodes.Test():
                return through("_timed", node)
        return node


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self, **settings: Any) -> None:
        super().__init__(optimized=False, **settings)
        self.filters = {name: _filter(name, self.filters[name]) for name in _FILTERS.split()}
        self.filters |= {"tojson": _to_json, "_copied": _copied, "_timed": _timed}
        self.filters["_made"] = lambda value: _budget.get().made(value)
        self.globals["namespace"] = _Namespace
        del self.globals["lipsum"]

    def metered(self, source: str) -> jinja2.Template:
        if len(source) > _MOST_SOURCE:
            raise OverflowError(f"it is over the limit of {_MOST_SOURCE >> 10} KB")
        return self.from_string(_Metering().visit(self.parse(source)).set_environment(self))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, str | int | float):
            return bool(_METHODS.fullmatch(attr))
        return super().is_safe_attribute(obj, attr, value)

    def call(self, context: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:
        budget, method = _budget.get(), getattr(function, "__wrapped__", function)
        others = [*arguments, *(value for key, value in named.items() if not key.endswith("_vars"))]
        if isinstance(text := getattr(method, "__self__", None), str):
            subject, *others = [*others, text] if method.__name__ == "join" else [text, *others]
            budget.foresee(method.__name__, subject, others)
        budget.spend(0)
        return budget.made(super().call(context, function, *arguments, **named))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator == "%" and isinstance(left, str):
            budget.foresee("format", left, [right])
        for value, times in [(left, right), (right, left)] if operator == "*" else []:
            budget.spend(
                budget.weight(value) * times if isinstance(value, Collection) and isinstance(times, int) else 0
            )
        if operator == "**" and abs(right) > 64:
            raise OverflowError("it makes too large a number")
        return budget.made(super().call_binop(context, operator, left, right))
