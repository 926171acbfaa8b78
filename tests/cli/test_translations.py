"""/v1/responses and /v1/messages through their own clients, which validate every reply. The model follows a script."""

import json

import anthropic
import openai
import pydantic
import pytest

from support import tiny
from support.serving import serving

CITY = {"type": "object", "properties": {"city": {"const": "Tōkyō"}}, "required": ["city"]}
FUNCTIONS = [{"type": "function", "name": name, "parameters": CITY} for name in ("weather", "zone")]
TOOLS = [{"name": name, "input_schema": CITY} for name in ("weather", "zone")]


class Pet(pydantic.BaseModel):
    name: str


@pytest.fixture(scope="module")
def server(scripted):
    with serving(scripted, "-t", 1, "--memory", 4, "--api-key", "none") as running:
        yield running


@pytest.fixture(params=["whole", "streamed"])
def respond(server, request):
    def response(**options):
        if request.param == "whole":
            return server.client.responses.create(model="gpt-5", **options)
        events = list(server.client.responses.create(model="gpt-5", stream=True, **options))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        final = events[-1].response
        assert [event.item for event in events if event.type == "response.output_item.done"] == final.output
        for index, item in enumerate(final.output):
            deltas = [event.delta for event in events if event.type.endswith(".delta") and event.output_index == index]
            assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)
        return final

    return response


def test_responses_go_through_a_tool_loop_with_or_without_the_store(respond):
    first = respond(input="Go", instructions="Be brief.", tools=FUNCTIONS[:1], reasoning={"effort": "low"})
    thought, call = first.output
    assert (thought.content[0].text, call.name, json.loads(call.arguments)) == ("HM", "weather", {"city": "Tōkyō"})
    assert first.usage.output_tokens_details.reasoning_tokens == 2
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    stored = respond(input=[result], previous_response_id=first.id, tools=FUNCTIONS[:1])
    resent = respond(input=[*tiny.user("Go"), *first.output, result], tools=FUNCTIONS[:1], store=False)
    assert (stored.output_text, stored.status) == (resent.output_text, resent.status) == ("OK", "completed")
    assert stored.usage.input_tokens == resent.usage.input_tokens
    with pytest.raises(openai.NotFoundError, match="not stored"):
        respond(input="More", previous_response_id=resent.id)


def test_responses_take_a_tool_choice_and_a_limit(respond):
    named = {"type": "function", "name": "zone"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        assert [item.name for item in respond(input="Go", tools=FUNCTIONS, tool_choice=choice).output] == ["zone"]
    cut = respond(input="Go", tools=FUNCTIONS, max_output_tokens=40)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_the_clients_helpers_parse_a_response(server):
    assert server.client.responses.parse(model="any", input="Go", text_format=Pet).output_parsed == Pet(name="")
    with server.client.responses.stream(model="any", input="Go", text_format=Pet) as stream:
        assert stream.get_final_response().output_parsed == Pet(name="")


def test_the_store_keeps_to_its_share_of_the_memory(server):
    responses = server.client.responses
    ids = [responses.create(model="any", input="Go", metadata={"note": "x" * 50_000}).id for _ in range(8)]
    assert responses.retrieve(ids[-1]).id == ids[-1]
    metrics = server.ask("/metrics", headers={"x-api-key": "none"})[1]
    assert 200_000 < float(metrics.partition("\neverlite_stored_bytes ")[2].split()[0]) <= 4e6 / 16
    responses.delete(ids[-1])
    for gone in (ids[0], ids[-1]):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone)


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"input": tiny.user([{"type": "input_image", "image_url": "x"}])}, "input_image"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        ({"input": []}, "messages"),
        ({"background": True}, "background"),
    ],
)
def test_responses_refuse_by_name(respond, options, saying):
    with pytest.raises(openai.BadRequestError, match=saying):
        respond(**{"input": "Go"} | options)


@pytest.fixture(scope="module")
def messages(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", _strict_response_validation=True).messages


@pytest.fixture(params=["whole", "streamed"])
def say(messages, request):
    def message(turns=None, **options):
        options = {"model": "any", "max_tokens": 200, "messages": turns or tiny.user("Go"), **options}
        if request.param == "whole":
            return messages.create(**options)
        with messages.stream(**options) as stream:
            return stream.get_final_message()

    return message


def test_messages_go_through_a_tool_loop(say, messages):
    options = {"tools": TOOLS[:1], "system": [{"type": "text", "text": "Be brief."}], "thinking": {"type": "adaptive"}}
    first = say(**options)
    thought, call = first.content
    assert (thought.thinking, call.name, call.input, first.stop_reason) == (
        "HM",
        "weather",
        {"city": "Tōkyō"},
        "tool_use",
    )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Rain"}]}
    turns = [*tiny.user("Go"), {"role": "assistant", "content": first.content}, *tiny.user([result])]
    last = say(turns, **options)
    assert ([block.text for block in last.content], last.stop_reason) == (["OK"], "end_turn")
    counted = messages.count_tokens(model="any", messages=turns, **options).input_tokens
    assert counted == last.usage.input_tokens + last.usage.cache_read_input_tokens


def test_messages_stop_continue_and_choose(say):
    begun = [*tiny.user("Go"), {"role": "assistant", "content": "Hello!"}]
    stopped = say(begun, stop_sequences=["K"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("O", "stop_sequence", "K")
    assert say(begun, max_tokens=1).stop_reason == "max_tokens"
    assert say(tools=TOOLS, tool_choice={"type": "tool", "name": "zone"}).content[0].name == "zone"
    shape = {"format": {"type": "json_schema", "schema": CITY}}
    assert json.loads(say(output_config=shape).content[0].text) == {"city": "Tōkyō"}


def test_messages_fail_in_anthropics_shape(say, server):
    with pytest.raises(anthropic.BadRequestError, match="image") as caught:
        say(tiny.user([{"type": "image", "source": {}}]))
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
    status, text, _ = server.ask("/v1/messages", {}, {"x-api-key": "wrong"})
    assert (status, json.loads(text)["type"]) == (401, "error")
