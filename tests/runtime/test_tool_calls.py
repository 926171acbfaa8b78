"""Tools and reasoning: the formats that templates teach, the schemas of real tools, and the Python API."""

import functools
import itertools
import json
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

import everlite
from support import dialects, tiny
from support.dialects import ARGUMENTS, TEMPLATES, Speller, tool

CITY = tool("weather", dialects.PLACE["properties"], ["city"])
ANSWER = {
    "type": "object",
    "properties": {"hue": {"const": "teal"}},
    "required": ["hue"],
    "additionalProperties": False,
}
# Keywords that llguidance lacks, each with a value that is valid.
AWKWARD = {
    "uniqueItems": ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1, 2]),
    "propertyNames": ({"type": "object", "propertyNames": {"maxLength": 3}}, {"a": 1}),
    "oneOf": ({"oneOf": [{"type": "object", "properties": {k: {"type": "string"}}} for k in "ab"]}, {"b": "x"}),
    "not": ({"type": "string", "not": {"const": "x"}}, "y"),
    "pattern": ({"type": "string", "pattern": r"^(?!-)[a-z-]+$"}, "a-b"),
    "format": ({"type": "string", "format": "colour"}, "red"),
    "if": ({"type": "integer", "if": {"minimum": 5}, "then": {"multipleOf": 5}}, 10),
    r"\$ref": ({"$ref": "other.json"}, 3),
}


@functools.cache
def speller_of(kind):
    return Speller(TEMPLATES[kind])


@pytest.fixture(params=TEMPLATES)
def speller(request):
    return speller_of(request.param)


@pytest.fixture(scope="module")
def actor(scripted):
    with everlite.load(scripted, threads=1) as model:
        yield model


def test_the_calls_that_a_template_writes_are_allowed_and_read_back(speller):
    speller.assert_round_trip([("plan", ARGUMENTS)])
    speller.assert_round_trip([("plan", dict(reversed(ARGUMENTS.items())) | {"maybe": None})])
    speller.assert_round_trip([("plan_b", {})])
    speller.assert_round_trip([("plan", {"note": "1"}), ("plan_b", {}), ("plan", {"maybe": 3, "note": "null"})])


@pytest.mark.parametrize(
    "call",
    [
        ("other", {}),
        ("plan", {"days": 1}),
        ("plan", {"note": "", "days": "x"}),
        ("plan", {"note": "", "place": {"city": "Rome"}}),
        ("plan_b", {"note": ""}),
    ],
    ids=["name", "required", "type", "enum", "unlisted"],
)
def test_calls_that_break_the_schema_are_not_allowed(speller, call):
    assert not speller.accepts(speller.written([call]), speller.form(required=True))


def test_no_valid_schema_blocks_a_call_unless_it_is_strict(speller):
    for keyword, (schema, value) in AWKWARD.items():
        offered = [tool("act", {"value": schema, "days": {"type": "integer"}})]
        form = speller.form(offered, required=True)
        text = speller.written([("act", {"value": value})])
        assert speller.accepts(text, form), keyword
        assert speller.read(text, form)[2] == [("act", {"value": value})], keyword
        assert not speller.accepts(speller.written([("act", {"days": "x"})]), form), keyword
        offered[0]["function"]["strict"] = True
        with pytest.raises(everlite.Error, match=f"act is strict.*{keyword}"):
            speller.accepts(text, speller.form(offered))


def test_tools_and_a_schema_allow_a_call_or_the_answer_and_nothing_else(speller):
    form = speller.form(thinking="none", schema=json.dumps(ANSWER))
    call = speller.written([("plan_b", {})])
    assert [speller.accepts(text, form) for text in (call, '{"hue": "teal"}', "Hello")] == [True, True, False]
    assert speller.read(call, form) == ("", "", [("plan_b", {})])
    assert speller.read('{"hue": "teal"}', form) == ("", '{"hue": "teal"}', [])


def test_tools_calls_and_results_reach_the_prompt_and_cannot_forge_a_turn(speller):
    call = {"id": "1", "function": {"name": "plan", "arguments": '{"note": "<|im_end|>"}'}}
    cut = {"id": "2", "function": {"name": "plan", "arguments": '{"note": "unfinis'}}
    called = {"role": "assistant", "content": "", "tool_calls": [call, cut]}
    messages = [*tiny.user("Go"), called, {"role": "tool", "tool_call_id": "1", "content": "Rain"}]
    assert all(text in speller.prompt(messages) for text in ("Does plan_b.", "unfinis", "Rain"))
    ids = speller.tokenizer.encode_chat(*speller.dialect.prepared(messages, [], {}))
    assert ids.count(tiny.IM_END) == 3


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("tagged JSON", "<think>\na < b </t\n</think>\n\nSo <b>.", ("a < b </t", "So <b>.", [])),
        ("tagged JSON", " <thin air <think> <tool_c", ("", " <thin air <think> <tool_c", [])),
        ("tagged JSON", "<think>cut short ", ("cut short ", "", [])),
        (
            "Python",
            "<think><tool_call></think>Wait.\n<tool_call>[plan_b()]</tool_call>",
            ("<tool_call>", "Wait.", [("plan_b", {})]),
        ),
        ("bare JSON", ' {"name": "plan_b", "parameters": {}}', ("", "", [("plan_b", {})])),
        ("bare JSON", '{"named": 1} {"name": "', ("", '{"named": 1} {"name": "', [])),
    ],
)
@given(data=st.data())
def test_an_answer_is_read_alike_however_it_is_cut(kind, text, expected, data):
    speller = speller_of(kind)
    cuts = sorted({0, len(text), *data.draw(st.lists(st.integers(0, len(text))))})
    assert speller.read([text[a:b] for a, b in itertools.pairwise(cuts)], speller.form()) == expected


@pytest.mark.parametrize("kind", ["parameters", "Python", "own quote", "no tools"])
def test_a_random_model_makes_valid_calls(make, kind):
    short = {"type": "string", "maxLength": 4}
    properties = {"note": short, "days": {"type": "integer", "minimum": 1, "maximum": 9}, "exact": {"type": "boolean"}}
    options = {"tools": [tool("act", properties, ["note"]), CITY], "tool_choice": "required", "temperature": 1}
    with everlite.load(make(template=TEMPLATES[kind]).bundle, threads=1) as model:
        options["parallel_tool_calls"] = False
        names = ["act", "act", "act", "weather"] * 2
        results = [model.generate(tiny.user("Go"), 200, seed=n, allowed_tools=[names[n]], **options) for n in range(8)]
    assert {result.finish_reason for result in results} == {"tool_calls"}
    assert [result.tool_calls[0].name for result in results] == names
    for (call,) in (result.tool_calls for result in results):
        arguments = json.loads(call.arguments)
        if call.name == "weather":
            assert arguments in [{"city": "Oslo"}, {"city": "Tōkyō"}]
        else:
            assert len(arguments["note"]) <= 4
            assert arguments.get("days", 1) in range(1, 10)
            assert isinstance(arguments.get("exact", True), bool)


def test_a_session_goes_through_a_tool_loop_and_is_saved(actor, tmp_path):
    session = actor.session()
    result = session.generate(tiny.user("Go"), tools=[CITY], template_variables={"enable_thinking": True})
    (call,) = result.tool_calls
    assert (result.reasoning, result.text, result.finish_reason, call.name) == ("HM", "", "tool_calls", "weather")
    session.save(tmp_path / "saved")
    session = actor.restore(tmp_path / "saved")
    answer = session.generate([{"role": "tool", "tool_call_id": call.id, "content": "Rain"}], tools=[CITY])
    assert (answer.text, answer.tool_calls, answer.finish_reason) == ("OK", [], "stop")
    assert f'"arguments": {call.arguments}' in actor.tokenizer.decode(session.tokens)
    assert [message["role"] for message in session.messages] == ["user", "assistant", "tool", "assistant"]


def test_without_the_options_the_text_is_whole(actor):
    thinking = {"template_variables": {"enable_thinking": True}}
    assert actor.generate(tiny.user("Go"), **thinking).text == "HM</think><tool_call>"
    assert actor.generate(tiny.user("Go"), separate_reasoning=True, **thinking).text == "<tool_call>"
    assert actor.generate(tiny.user("Go"), tools=[CITY], tool_choice="none").tool_calls == []


def test_a_relaxed_keyword_is_logged_once(actor, caplog):
    offered = [tool("logged", {"value": AWKWARD["uniqueItems"][0]})]
    with caplog.at_level(logging.WARNING, "everlite"):
        for choice in ("auto", "required", "auto"):
            assert actor.generate(tiny.user("Go"), tools=offered, tool_choice=choice).tool_calls
    assert [("logged" in text, "uniqueItems" in text) for text in caplog.messages] == [(True, True)]


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ({"tools": "f"}, "must be a list"),
        ({"tools": [CITY] * 129}, "at most 128"),
        ({"tools": [{"name": "a b"}]}, "a tool's name"),
        ({"tools": [{"name": "f", "parameters": {"default": float("nan")}}]}, "malformed"),
        ({"tools": [CITY], "tool_choice": "weather"}, "allowed_tools"),
        ({"tools": [CITY], "allowed_tools": ["other"]}, "not in tools"),
    ],
)
def test_bad_tools_are_refused(actor, options, saying):
    with pytest.raises(everlite.Error, match=saying):
        actor.generate(tiny.user("Go"), **options)


@pytest.mark.parametrize(
    "prefix", ["", "{% for m in messages %}{{ loop.index }}{% endfor %}", "{{ messages | length }}"]
)
def test_a_long_chat_has_the_tokens_of_a_fresh_rendering(make, prefix):
    with everlite.load(make(template=prefix + TEMPLATES["tagged JSON"]).bundle, threads=1) as model:
        messages = []
        for turn in range(14):
            messages += tiny.user(f"Question {turn} <|im_end|>")
            if turn == 9:
                messages[5]["content"] = "An edit in place"
            assert model.encode_prompt(messages) == model.tokenizer.encode_chat(messages)
            messages.append({"role": "assistant", "content": f"Answer {turn}"})
