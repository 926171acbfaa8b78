"""Programs written against a release keep working. The files in surfaces/ are never regenerated."""

import ast
from pathlib import Path

import pytest

from support.surface import surface

SURFACES = Path(__file__).with_name("surfaces")
REQUIRED = None


def parameters(signature):
    """The positional ones in order and the keyword-only ones, with their defaults; and which of * and ** it takes."""
    arguments = ast.parse(f"def f{signature}: pass").body[0].args
    names = [argument.arg for argument in arguments.posonlyargs + arguments.args]
    defaults = [REQUIRED] * (len(names) - len(arguments.defaults)) + [*map(ast.unparse, arguments.defaults)]
    positional = dict(zip(names, defaults, strict=True))
    keywords = {
        argument.arg: default and ast.unparse(default)
        for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    }
    stars = {star for star, taken in (("*", arguments.vararg), ("**", arguments.kwarg)) if taken}
    return positional, keywords, stars


def still_fits(old, new):
    """Whether each call of the old signature means the same to the new one."""
    old_positional, old_keywords, old_stars = parameters(old)
    new_positional, new_keywords, new_stars = parameters(new)
    if list(new_positional)[: len(old_positional)] != list(old_positional):
        return False
    if not old_stars <= new_stars:
        return False
    before = old_positional | old_keywords
    after = new_positional | new_keywords
    if not before.keys() <= after.keys():
        return False
    for name, default in after.items():
        if name not in before and default is REQUIRED:
            return False
        if before.get(name) not in (REQUIRED, default):
            return False
    return True


def broken(released, present):
    """The released lines that the present ones do not honour."""
    signatures = {line.partition("(")[0]: line[line.index("(") :] for line in present if "(" in line}
    lost = []
    for line in released:
        if line in present:
            continue
        name, bracket, rest = line.partition("(")
        if not (bracket and name in signatures and still_fits(bracket + rest, signatures[name])):
            lost.append(line)
    return lost


def test_everything_that_was_released_is_still_there():
    released = [line for file in SURFACES.iterdir() for line in file.read_text().splitlines()]
    assert "everlite.Model.path" in released
    assert broken(released, surface()) == []


@pytest.mark.parametrize(
    ("present", "fits"),
    [
        ("f(a, b=1, *, c=2, **options)", True),
        ("f(a, b=1, new=0, *, newer=0, c=2, **options)", True),
        ("f(a=0, b=1, c=2, **options)", True),
        ("g(a, b=1, *, c=2, **options)", False),
        ("f", False),
        ("f(x, b=1, *, c=2, **options)", False),
        ("f(a, new=0, b=1, *, c=2, **options)", False),
        ("f(a, *, b=1, c=2, **options)", False),
        ("f(a, b=0, *, c=2, **options)", False),
        ("f(a, b, *, c=2, **options)", False),
        ("f(a, b=1, *, c=2, new, **options)", False),
        ("f(a, b=1, **options)", False),
        ("f(a, b=1, *, c=2)", False),
    ],
)
def test_additions_pass_and_other_changes_do_not(present, fits):
    assert (not broken(["f(a, b=1, *, c=2, **options)"], [present])) == fits
