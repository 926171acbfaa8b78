"""Tool calls and reasoning over HTTP. The tiny model is steered with logit_bias."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from support import tiny
from support.serving import serving


def template(call):
    return (
        "{% if tools %}{% for t in tools %}{{ t.function.name }}: {{ t.function.description }}\n{% endfor %}{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
        + call
        + "{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
    )


TAGGED = template("<tool_call>\n{{ c.function | tojson }}\n</tool_call>")
BARE = template('{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}')
PLACE = {
    "type": "object",
    "properties": {"place": {"$ref": "#/$defs/place"}},
    "required": ["place"],
    "$defs": {
        "place": {
            "properties": {"city": {"enum": ["Oslo", "Tōkyō"]}},
            "required": ["city"],
            "additionalProperties": False,
            "type": "object",
        }
    },
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Looks outside.", "parameters": PLACE}},
    {"type": "function", "function": {"name": "now"}},
]
WEATHER = {"type": "function", "function": {"name": "weather"}}
CITIES = [{"place": {"city": city}} for city in ("Oslo", "Tōkyō")]
LETTERS = dict.fromkeys(range(97, 123), 30)


@pytest.fixture(scope="module")
def client(make):
    names = {kind: str(make(template=text).bundle) for kind, text in [("tagged", TAGGED), ("bare", BARE)]}
    with serving(*names.values(), "-t", 1) as server:
        yield server.client.chat.completions, names


@pytest.fixture(params=["whole", "streamed"])
def ask(client, request):
    def choice(kind="tagged", messages=None, **options):
        options = {"model": client[1][kind], "messages": messages or tiny.user("hi"), **options}
        if request.param == "whole":
            return client[0].create(**options).choices[0]
        state = ChatCompletionStreamState()
        for chunk in client[0].create(stream=True, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices[0]

    return choice


@pytest.mark.parametrize("kind", ["tagged", "bare"])
def test_a_named_tool_is_called_and_its_result_goes_back(ask, kind):
    choice = ask(kind, tools=TOOLS, tool_choice=WEATHER)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, choice.message.content) == ("tool_calls", "weather", None)
    assert json.loads(call.function.arguments) in CITIES
    function = {"name": "weather", "arguments": call.function.arguments}
    history = [
        *tiny.user("hi"),
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": call.id, "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": call.id, "content": "rain"},
    ]
    answer = ask(kind, history, tools=TOOLS, logit_bias=LETTERS, max_tokens=5)
    assert (len(answer.message.content), answer.message.tool_calls) == (5, None)


def test_required_picks_any_tool_and_none_forbids_all(ask):
    (call,) = ask(tools=TOOLS, tool_choice="required", logit_bias={ord("n"): 30}).message.tool_calls
    assert (call.function.name, call.function.arguments) == ("now", "{}")
    plain = ask(tools=TOOLS, tool_choice="none", logit_bias={tiny.TOOL_CALL: 50}, max_tokens=2).message
    assert (plain.content, plain.tool_calls) == ("<tool_call>" * 2, None)


def test_a_call_that_the_model_begins_is_held_to_the_schema(ask):
    options = {"tools": TOOLS, "logit_bias": {tiny.TOOL_CALL: 50, ord("w"): 30}}
    choice = ask(parallel_tool_calls=False, **options)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, json.loads(call.function.arguments) in CITIES) == ("tool_calls", True)
    several = ask(max_tokens=170, **options)
    assert several.finish_reason == "length"
    assert [json.loads(call.function.arguments) in CITIES for call in several.message.tool_calls[:2]] == [True, True]
    assert len({call.id for call in several.message.tool_calls}) == len(several.message.tool_calls)


def test_reasoning_has_its_own_field(ask):
    thinking = {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
    message = ask(max_tokens=6, logit_bias=LETTERS, **thinking).message
    assert (len(message.reasoning_content), message.content or "") == (6, "")
    assert ask(max_tokens=2, logit_bias={tiny.END_THINK: 50}, **thinking).message.content == "</think>"  # the second


def test_allowed_tools_narrow_the_choice(ask):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [WEATHER]}}
    choice = ask(tools=TOOLS, tool_choice=allowed, parallel_tool_calls=False, logit_bias={ord("n"): 30})
    assert [call.function.name for call in choice.message.tool_calls] == ["weather"]


def test_a_chat_goes_on_after_a_call_that_the_limit_cut(ask):
    cut = ask(tools=TOOLS, tool_choice=WEATHER, max_tokens=45)
    (call,) = cut.message.tool_calls
    assert (cut.finish_reason, call.function.arguments.endswith("}")) == ("length", False)
    function = {"name": "weather", "arguments": call.function.arguments}
    called = {"role": "assistant", "tool_calls": [{"id": call.id, "type": "function", "function": function}]}
    history = [*tiny.user("hi"), called, {"role": "tool", "tool_call_id": call.id, "content": "Unreadable."}]
    assert ask(messages=history, tools=TOOLS, tool_choice=WEATHER).finish_reason == "tool_calls"
