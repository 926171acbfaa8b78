"""No test patches or assigns a private attribute. After a rename, such a test would pass and test nothing."""

import ast

import pytest

from support.paths import ROOT

PATCHERS = {"setattr", "delattr", "__setattr__", "patch", "object", "multiple"}  # builtins', pytest's and mock's


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_own(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def reaches_private(node):
    """Whether a chain such as `a._b.c` goes through another object's private attribute."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and not is_own(node.value):
            return True
        node = node.value
    return False


def patches_private(call):
    function = ast.unparse(call.func).rpartition(".")[2]
    if function not in PATCHERS or not call.args:
        return False
    if reaches_private(call.args[0]):
        return True
    strings = [node.value for node in call.args[:2] if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    names = [string.rpartition(".")[2] for string in strings]
    names += [keyword.arg for keyword in call.keywords if keyword.arg]
    return any(map(is_private, names))


def offending_lines(source):
    lines = set()
    for node in ast.walk(ast.parse(source)):
        is_target = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
        if is_target and reaches_private(node):
            lines.add(node.lineno)
        if isinstance(node, ast.Call) and patches_private(node):
            lines.add(node.lineno)
    return sorted(lines)


def test_no_test_patches_or_assigns_one():
    files = sorted((ROOT / "tests").rglob("*.py"))
    assert ROOT / "tests/conftest.py" in files
    found = [f"{file.relative_to(ROOT)}:{line}" for file in files for line in offending_lines(file.read_bytes())]
    assert found == []


@pytest.mark.parametrize(
    "source",
    [
        "a._b = 1",
        "a._b += 1",
        "c, a._b = 1, 2",
        "a._b.origin = 1",
        "a._b[0] = 1",
        "self.a._b = 1",
        "del a._b",
        "setattr(a, '_b', 1)",
        "monkeypatch.setattr(a, '_b', 1)",
        "monkeypatch.setattr(a._b, 'c', 1)",
        "monkeypatch.setattr('a._b', 1)",
        "mock.patch('a._b')",
        "mock.patch.object(a, '_b')",
        "mock.patch.multiple(a, _b=1)",
    ],
)
def test_what_is_refused(source):
    assert offending_lines(source) == [1]


@pytest.mark.parametrize(
    "source",
    ["a.b = 1", "self._b = 1", "self._b[0] = 1", "c = a._b", "a.__doc__ = ''", "monkeypatch.setattr(a, 'b', '_c')"],
)
def test_what_is_allowed(source):
    assert offending_lines(source) == []
