"""Chat templates as programs: hostile ones are stopped, and ordinary ones are reduced to plain strings."""

import tracemalloc
from types import SimpleNamespace

import pytest

import everlite
from everlite.format.manifest import TEMPLATE, Affixes, Thoughts
from everlite.text import budget
from everlite.text.template import ChatTemplate
from everlite_export._turns import turn_format
from support import tiny

BIG = "{% set big = 'x' * 500000 %}"
GROWING = "{%% set n = namespace(v='xx') %%}{%% for i in range(200) %%}%s{%% endfor %%}{{ n.v }}"
HOSTILE = [
    "{{ ''.__class__.__mro__[1].__subclasses__() }}",
    "{{ cycler.__init__.__globals__.os.getpid() }}",
    "{{ raise_exception.__globals__.keys() }}",
    "{% include 'template' %}",
    "{{ messages.append(1) }}",
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    BIG + "{% for a in big %}{% for b in big if false %}{% endfor %}{% endfor %}",
    BIG + "{% for a in big %}{% for b in big %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{% set _ = f(n - 1) %}{% set _ = f(n - 1) %}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    *(GROWING % f"{{% set n.v = {x} %}}" for x in ["n.v ~ n.v", "n.v + n.v", "[n.v, n.v]", "{1: n.v, 2: n.v}"]),
    *(GROWING % f"{{% set n.v = {x} %}}" for x in ["dict(a=n.v, b=n.v)", "(n.v, n.v)", "n.v | tojson"]),
    GROWING % "{% set v %}{{ n.v }}{{ n.v }}{% endset %}{% set n.v = v %}",
    *(f"{{{{ {x} }}}}" for x in ["'x' * 10**10", "10**10 * [1]", "9 ** 9999999999", "lipsum(10**8)", "(9**60)**60"]),
    *(f"{{{{ 'x'{x} }}}}" for x in [".ljust(10**10)", "|center(10**10)", "|indent(10**10, true)", ".encode()"]),
    *(f"{{{{ {x} }}}}" for x in ["'%9999999999d' % 1", "'%*d' % (10**10, 1)", "'{:9999999999}'.format(1)"]),
    *(f"{{{{ {x} }}}}" for x in ["'{:{}}'.format(1, 10**10)", "[1] | tojson(indent=10**10)", "(1).to_bytes(10**10)"]),
    *(f"{BIG}{{{{ big{x} }}}}" for x in [".replace('x', big)", "|replace('', big)", ".join(big)", "|join(big)"]),
    *(f"{BIG}{{{{ big{x} }}}}" for x in ["|map('default', big)|map(attribute='a', default=big)|list", ".rfind(big)"]),
    BIG + "{{ dict.fromkeys(range(99999), big) }}",
    "{{ strftime_now('%999999999Y') }}",
    "{{ " + "(" * 5000 + " }}",
    "x" * 300_000,
]


@pytest.mark.parametrize("source", HOSTILE, ids=range(len(HOSTILE)))
def test_a_hostile_template_is_stopped(monkeypatch, source):
    monkeypatch.setattr(budget, "SECONDS", 0.2)
    tracemalloc.start()
    try:
        with pytest.raises(everlite.Error, match="chat template failed"):
            ChatTemplate(source, {}).render(tiny.user("Hi"), {})
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def test_the_limits_leave_ordinary_templates_alone():
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    source = (
        "{% set n = namespace(last=0) %}{% macro tag(x) %}<{{ x | upper }}>{% endmacro %}"
        "{% for m in messages[::-1] if m.role != 'tool' %}{% set n.last = loop.index0 + 2 ** 3 % 5 %}{% endfor %}"
        "{% for m in messages %}{{ tag(m.role) ~ m.content.split('</think>')[-1].lstrip('\n').replace('a', 'b') }}"
        "{{ '%s/%d' % (loop.last, messages | length) + '{}:'.format(loop.previtem is defined) + '-' * 2 }}"
        "{% for k, v in m.items() %}{{ ', '.join([k, v[:2] | trim]) | indent(2, true) }}{% else %}!{% endfor %}"
        "{% endfor %}{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='role') | join('|') }}"
        "{{ n.last }}{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}"
    )
    messages = [
        {"role": ["user", "assistant"][i % 2], "content": f"{i} a</think>\n" + "word " * 200} for i in range(2000)
    ]
    expected = ImmutableSandboxedEnvironment().from_string(source).render(messages=messages)
    assert ChatTemplate(source, {}).render(messages, {}) == expected


def turns(source):
    return turn_format(SimpleNamespace(files={TEMPLATE: source.encode()}, special_tokens={"bos_token": "<s>"}))


def test_turns_of_chatml():
    found = turns(tiny.TEMPLATE)
    assert (found.start, found.default_system, found.answer, found.trim) == (
        "<s>",
        "",
        "<|im_start|>assistant\n",
        False,
    )
    for role in ("system", "user", "assistant"):
        assert getattr(found, role) == Affixes(f"<|im_start|>{role}\n", "<|im_end|>\n")
    assert found.thoughts is None


@pytest.mark.parametrize(
    ("tidying", "expected"),
    [
        ("", Thoughts("</think>", "nothing")),
        (".lstrip('\\n')", Thoughts("</think>", "newlines")),
        (".strip()", Thoughts("</think>", "space")),
        (".upper()", None),
    ],
)
def test_turns_say_how_earlier_thoughts_are_dropped(tidying, expected):
    shown = f"m.content.split('</think>')[-1]{tidying} if '</think>' in m.content else m.content"
    assert turns(tiny.TEMPLATE.replace("m.content", shown)).thoughts == expected


def test_turns_with_a_default_system_prompt_that_is_the_only_one():
    found = turns(
        "Be kind. {% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}"
        "[{{ m.role }}]{{ m.content | trim }};{% endfor %}{{ '[assistant]Well' if add_generation_prompt }}"
    )
    assert (found.default_system, found.system, found.answer, found.trim) == (
        "Be kind. ",
        None,
        "[assistant]Well",
        True,
    )


@pytest.mark.parametrize(
    "source",
    ["{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}", "{{ messages[-1].content }}", "{{", ""],
)
def test_a_template_that_prefixes_cannot_express_has_no_turns(source):
    assert turns(source) is None
