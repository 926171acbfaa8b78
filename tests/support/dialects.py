"""Chat templates for each way of spelling a tool call, a model that follows a script, and a round trip for calls."""

import json

import numpy as np

import everlite_export
from everlite import Tokenizer
from everlite._chat.dialect import Dialect
from everlite._chat.grammar import Form, grammar
from everlite._chat.reader import Reader
from everlite._chat.tools import checked_offer
from everlite._tasks.results import whole_calls
from everlite.text.constraint import Schemas
from support import tiny

_PAIRS = "{% for key, value in c.function.arguments.items() %}"
_QUOTED = (
    "{% macro spell(v) %}{% if v is string %}<q>{{ v }}<q>{% elif v is mapping %}{{ '{' }}{% for k in v %}"
    "{{ k }}:{{ spell(v[k]) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}{% elif v is sequence %}[{% for x in v %}"
    "{{ spell(x) }}{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def template(call, before="", after="", macros=""):
    """Its prompt ends in ! after a tool's result, in an open thought if thinking is on, and otherwise in ?."""
    return (
        macros + "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }};{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}" + call + "{% endfor %}" + after + "{% endif %}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{{ '!' if messages[-1].role == 'tool' else '<think>' if enable_thinking else '?' }}{% endif %}"
    )


TEMPLATES = {
    "tagged JSON": template("<tool_call>\n{{ c.function | tojson }}\n</tool_call>"),
    "bare JSON": template('{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'),
    "special token": template("<s>{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"),
    "JSON list": template("{{ c.function | tojson }}{{ ', ' if not loop.last }}", "<tool_call>[", "]"),
    "parameters": template(
        "<tool_call>\n<function={{ c.function.name }}>\n" + _PAIRS + "<parameter={{ key }}>\n"
        "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    ),
    "Python": template(
        "{{ c.function.name }}(" + _PAIRS + "{{ key }}={{ [value] | string | trim('[]') if value is string else"
        " value | tojson }}{{ ', ' if not loop.last }}{% endfor %}){{ ', ' if not loop.last }}",
        "<tool_call>[",
        "]</tool_call>",
    ),
    "own quote": template(
        "<tool_call>call:{{ c.function.name }}{{ spell(c.function.arguments) }}</tool_call>", macros=_QUOTED
    ),
    "no tools": tiny.TEMPLATE,
}


def tool(name, properties, required=(), **more):
    parameters = {"type": "object", "properties": properties, "required": list(required), **more}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}


PLACE = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Tōkyō"]}}, "required": ["city"]}
PROPERTIES = {
    "note": {"type": "string"},
    "digits": {"type": "string"},
    "days": {"type": "integer"},
    "share": {"type": "number"},
    "exact": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "place": {"$ref": "#/$defs/place"},
    "maybe": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
}
TOOLS = [tool("plan", PROPERTIES, ["note"], **{"$defs": {"place": PLACE}}), tool("plan_b", {})]
ARGUMENTS = {
    "days": -12,
    "note": 'Say "hé", then\n<b> & {go}',
    "digits": "007",
    "share": 0.25,
    "exact": True,
    "tags": ["a, b", ""],
    "place": {"city": "Tōkyō"},
}


class Speller:
    """What a model with this template would write, and what we make of it."""

    def __init__(self, source, special_tokens=None, stops=()):
        description = tiny.tokenizer_json()
        known = [token["content"] for token in description["added_tokens"]]
        added = [text for text in dict.fromkeys(stops) if text not in known]
        ending = description["added_tokens"][2]
        description["added_tokens"] += [ending | {"id": i, "content": t} for i, t in enumerate(added, 256 + len(known))]
        self.tokenizer = Tokenizer(json.dumps(description), source, special_tokens or {}, 320)
        self.stops = [self.tokenizer.encode(text, False)[0] for text in ["<|im_end|>", *stops]]
        self.dialect = Dialect(self.tokenizer, self.stops)
        self.schemas = Schemas(lambda: json.dumps(description), 320, self.stops)

    def prompt(self, messages, tools=TOOLS, **variables):
        shown = checked_offer(tools, "auto", None, True).shown
        ids = self.tokenizer.encode_chat(*self.dialect.prepared(messages, shown, variables))
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def written(self, calls):
        """By the template itself, from the marker to the end of the turn."""
        made = [{"id": f"call0000{i}", "function": {"name": n, "arguments": a}} for i, (n, a) in enumerate(calls)]
        question = tiny.user("The question")
        text = self.prompt(
            [*question, {"role": "assistant", "content": "", "tool_calls": made}], add_generation_prompt=False
        )
        answer = text.rpartition("The question")[2]
        ids = self.tokenizer.encode(answer[answer.index(self.dialect.syntax.marker) :], False)
        return self.tokenizer.decode(
            ids[: next((i for i, t in enumerate(ids) if t in self.stops), None)], False
        ).rstrip()

    def form(self, tools=TOOLS, thinking="allowed", **options):
        allowed = checked_offer(tools, "auto", None, True).allowed
        return Form(
            self.dialect.thoughts, thinking, syntax=self.dialect.syntax, tools=allowed, parallel=True, **options
        )

    def accepts(self, text, form):
        """As a whole answer."""
        constraint = self.schemas.compile_grammar(grammar(form), [0])  # with a token banned, no spelling is forced
        ids = []
        for token in [*self.tokenizer.encode(text, False), self.stops[0]]:
            constraint.follow(ids, 0)
            if constraint.masked(np.zeros(320, np.float32))[token] < 0:
                return False
            ids.append(token)
        return True

    def read(self, pieces, form):
        """The reasoning, the content and the calls."""
        reader = Reader(form, continues=False)
        parts = [reader.push(piece, last=False) for piece in pieces] + [reader.push("", last=True)]
        calls = whole_calls(call for part in parts for call in part.calls)
        texts = "".join(part.reasoning for part in parts), "".join(part.content for part in parts)
        return *texts, [(call.name, json.loads(call.arguments)) for call in calls]

    def assert_round_trip(self, calls):
        text = self.written(calls)
        for form in (self.form(), self.form(required=True)):
            assert self.accepts(text, form), text
            assert self.read(text, form) == self.read([text], form) == ("", "", calls), text


def scripted(folder, source=TEMPLATES["tagged JSON"]):
    """A bundle that thinks "HM" if it may, calls a tool if it has one, and says "OK" to the result."""
    script = {"?": tiny.TOOL_CALL, "!": "O", "O": "K", ">": "H", "H": "M", "M": tiny.END_THINK}
    script[tiny.END_THINK] = tiny.TOOL_CALL

    def number(token):
        return ord(token) if isinstance(token, str) else token

    def edit(weights):
        for name, values in weights.items():
            values[...] = "norm" in name
        embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
        embedding[:, 0] = 1
        head[[tiny.IM_END, ord('"'), ord("}"), ord("{")], 0] = 6, 5, 4, 3  # off the script, it ends as soon as it may
        for axis, (token, following) in enumerate(script.items(), 1):
            embedding[number(token), axis] = 1
            head[number(following), axis] = 12

    checkpoint = tiny.write_checkpoint(folder / "checkpoint", edit=edit, template=source, tie_word_embeddings=False)
    return everlite_export.export(checkpoint, folder / "bundle", "float32")
