"""Tools and thoughts with every published chat template, and a call by the real SmolLM2."""

import json

import pytest

import everlite
from support import tiny
from support.dialects import Speller, tool

pytestmark = pytest.mark.oracle
ENDS_OF_TURNS = ["<end_of_turn>", "<turn|>", "<|eot_id|>", "<|end|>", "<|end_of_text|>"]
# Several templates print a nested value as Python would, and escape nothing in a string.
ARGUMENTS = {"days": -12, "digits": "007", "exact": True, "note": "Hé, <b> & {go}", "share": 0.25}


@pytest.fixture
def spellers(data):
    found = {}
    for folder in sorted((data / "published").glob("*--*")):
        file, jinja = folder / "tokenizer_config.json", folder / "chat_template.jinja"
        settings = json.loads(file.read_text()) if file.exists() else {"bos_token": "<s>", "eos_token": "</s>"}
        source = jinja.read_text() if jinja.exists() else settings.get("chat_template")
        tokens = {
            key: value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str | dict)
        }
        tokens = {key: value if isinstance(value, str) else value["content"] for key, value in tokens.items()}
        if source:
            found[folder.name] = Speller(source, tokens, [tokens["eos_token"], *ENDS_OF_TURNS])
    assert len(found) >= 19
    return found


def test_each_templates_calls_are_allowed_and_read_back(spellers):
    for speller in spellers.values():
        speller.assert_round_trip([("plan", ARGUMENTS)])
        speller.assert_round_trip([("plan_b", {})])
        if speller.dialect.syntax.ending.between:
            speller.assert_round_trip([("plan", ARGUMENTS), ("plan_b", {})])


def test_the_most_tools_and_a_result_fit_each_template(spellers):
    properties = {f"p{n}": {"type": "string", "description": "x" * 80} for n in range(4)}
    tools = [tool(f"tool{n}", properties | {f"own{n}": {"type": "integer"}}, ["p0"]) for n in range(128)]
    call = {"id": "call00001", "function": {"name": "tool127", "arguments": '{"p0": "Value"}'}}
    called = {"role": "assistant", "content": "", "tool_calls": [call]}
    messages = [*tiny.user("Go"), called, {"role": "tool", "tool_call_id": call["id"], "content": "Rain"}]
    for name, speller in spellers.items():
        assert all(text in speller.prompt(messages, tools) for text in ("Does tool127.", "Value", "Rain")), name
        assert speller.accepts(speller.written([("tool127", {"p0": "a"})]), speller.form(tools)), name


def test_smollm2_calls_a_tool(smollm2):
    weather = tool("get_weather", {"city": {"type": "string"}}, ["city"])
    options = {"tools": [weather], "tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    with everlite.load(smollm2()) as model:
        (call,) = model.generate(tiny.user("What is the weather in Paris?"), 60, **options).tool_calls
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
