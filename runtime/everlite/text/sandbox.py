"""Jinja's sandbox, with limits on time and memory, since a template is a stranger's program.

Whatever a template builds is charged to a budget. An operation whose result can dwarf its operands is charged before it
runs, or is not offered at all.
"""

import functools
import json
import re
from collections.abc import Callable, Collection
from typing import Any

import jinja2.sandbox
import jinja2.utils
import jinja2.visitor
from jinja2 import nodes

from everlite.text.budget import current_budget

_MOST_SOURCE = 256 << 10  # characters
_FILTERS = """abs attr capitalize count d default dictsort e escape first float format indent int items join last length
    list lower map max min reject rejectattr replace reverse safe select selectattr sort string title trim unique
    upper"""
_METHODS = re.compile(
    r"is\w+|[lr]?(strip|split|find|index|partition)|(starts|ends)with|remove(pre|suf)fix|splitlines|count|lower|upper"
    r"|title|capitalize|casefold|replace|join|format"
)


def _copied(value: Any) -> Any:
    budget = current_budget.get()
    budget.spend(budget.weight(value))
    return value


def _joined(value: Any) -> Any:
    if not isinstance(value, str):
        return _copied(value)
    current_budget.get().joined(len(value))
    return value


def _timed(value: Any) -> Any:
    current_budget.get().spend(0)
    return value


def _filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja puts its context before the subject

    @functools.wraps(function)
    def charged(*arguments: Any, **named: Any) -> Any:
        budget = current_budget.get()
        budget.foresee(name, arguments[first], [*arguments[first + 1 :], *named.values()])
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
            case nodes.Output():
                node.nodes = [through("_copied", part) for part in node.nodes]
            case nodes.Concat():
                node.nodes = [through("_joined", part) for part in node.nodes]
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
        self.filters |= {"tojson": _to_json, "_copied": _copied, "_joined": _joined, "_timed": _timed}
        self.filters["_made"] = lambda value: current_budget.get().made(value)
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
        budget = current_budget.get()
        method = getattr(function, "__wrapped__", function)
        others = [*arguments, *(value for key, value in named.items() if not key.endswith("_vars"))]
        text = getattr(method, "__self__", None)
        if isinstance(text, str):
            operands = [text, *others]
            if method.__name__ == "join":  # its subject is the list, as the filter's is
                operands = [*others, text]
            budget.foresee(method.__name__, operands[0], operands[1:])
        budget.spend(0)
        return budget.made(super().call(context, function, *arguments, **named))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        budget = current_budget.get()
        if operator == "+" and isinstance(left, str) and isinstance(right, str):
            budget.joined(len(left) + len(right))
            return left + right
        if operator == "%" and isinstance(left, str):
            budget.foresee("format", left, [right])
        if operator == "*":
            for value, times in [(left, right), (right, left)]:
                if isinstance(value, Collection) and isinstance(times, int):
                    budget.spend(budget.weight(value) * times)
        if operator == "**" and abs(right) > 64:
            raise OverflowError("it makes too large a number")
        return budget.made(super().call_binop(context, operator, left, right))
