"""Every text route says what was forgotten, through the real `openai` and `anthropic` clients."""

import anthropic
import pytest

import everlite
from support import tiny
from support.serving import serving

CONTEXT = 128
LIMIT = 6
NOTHING = {"tokens": 0, "messages": [], "cut": []}
SYSTEM = {"role": "system", "content": "Be brief."}
TEXTS = ["Alpha is first.", "Bravo answers.", " ".join(map(str, range(100, 140))), "Delta.", "Echo?"]
TURNS = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(TEXTS)]
ENDLESS = {"ignore_eos": True}

pytestmark = pytest.mark.filterwarnings("ignore::everlite.ContextWarning")
streaming = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def server(bundle):
    with serving(bundle, "-c", CONTEXT, "-t", 1, "-n", LIMIT) as running:
        yield running


@pytest.fixture(scope="module")
def lost(bundle):
    """Tokens that a session has read and does not hold, after answering the prompt."""

    def count(prompt, limit=LIMIT):
        session = model.session()
        session.generate(prompt, limit, ignore_stop_tokens=True)
        missing = len(model.encode_prompt(prompt)) + limit - 1 - session.held  # the last token is never read
        assert missing > 0
        return missing

    with everlite.load(bundle, CONTEXT, threads=1) as model:
        yield count


def chat(server, messages, stream, **options):
    create = server.client.chat.completions.create
    if not stream:
        return create(model="any", messages=messages, extra_body=ENDLESS, **options).forgotten
    options["stream_options"] = {"include_usage": True}
    *_, last, usage = create(model="any", messages=messages, extra_body=ENDLESS, stream=True, **options)
    assert last.choices[0].finish_reason
    assert last.forgotten == usage.forgotten
    return last.forgotten


def respond(server, stream, **options):
    reply = server.client.responses.create(model="any", stream=stream, extra_body=ENDLESS, **options)
    if not stream:
        return reply
    *_, last = reply
    assert last.forgotten == last.response.forgotten
    return last.response


def message(server, stream, **options):
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    reply = client.messages.create(model="any", max_tokens=LIMIT, stream=stream, extra_body=ENDLESS, **options)
    if not stream:
        return reply.forgotten
    *_, delta, stop = reply
    assert delta.forgotten == stop.forgotten
    return delta.forgotten


@streaming
def test_a_short_chat_forgets_nothing(server, stream):
    assert chat(server, TURNS[:1], stream) == NOTHING
    assert respond(server, stream, input="Hi").forgotten == NOTHING
    assert message(server, stream, messages=TURNS[:1]) == NOTHING


@streaming
def test_each_api_gives_indices_into_its_own_request(server, lost, stream):
    with_system = {"tokens": lost([SYSTEM, *TURNS]), "messages": [1, 2], "cut": [3]}
    assert chat(server, [SYSTEM, *TURNS], stream) == with_system
    assert respond(server, stream, input=[SYSTEM, *TURNS]).forgotten == with_system
    without_system = with_system | {"messages": [0, 1], "cut": [2]}
    assert respond(server, stream, instructions=SYSTEM["content"], input=TURNS).forgotten == without_system
    assert message(server, stream, system=SYSTEM["content"], messages=TURNS) == without_system


def test_messages_that_are_joined_or_split_keep_their_indices(server):
    joined = [*tiny.user("Zulu."), *TURNS]
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    parts = [{"type": "tool_result", "tool_use_id": "a", "content": TEXTS[2]}, {"type": "text", "text": "And now?"}]
    split = [*joined[:2], {"role": "assistant", "content": [call]}, {"role": "user", "content": parts}]
    for forgotten in respond(server, False, input=joined).forgotten, message(server, False, messages=split):
        assert (forgotten["messages"], forgotten["cut"]) == ([0, 1, 2], [3])


def test_what_has_no_index_counts_in_the_tokens(server, lost):
    long_answer = chat(server, TURNS[:1], False, max_tokens=200)
    assert long_answer == {"tokens": lost(TURNS[:1], 200), "messages": [0], "cut": []}
    first = respond(server, False, input=TURNS)
    assert server.client.responses.retrieve(first.id).forgotten == first.forgotten
    second = respond(server, False, input="Foxtrot?", previous_response_id=first.id).forgotten
    assert second["tokens"] > first.forgotten["tokens"]
    assert (second["messages"], second["cut"]) == ([], [])


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of this endpoint
@pytest.mark.parametrize("options", [{}, {"echo": True, "logprobs": 0}])
def test_completions_count_tokens_for_each_prompt(server, lost, options):
    create = server.client_with("none", strict=False).completions.create
    options = {"model": "any", "prompt": ["short", TEXTS[2]], "extra_body": ENDLESS, **options}
    expected = NOTHING | {"tokens": lost(TEXTS[2])}
    assert create(**options).forgotten == expected
    ends = [chunk for chunk in create(stream=True, **options) if chunk.choices[0].finish_reason]
    assert {chunk.choices[0].index: chunk.forgotten for chunk in ends} == {0: NOTHING, 1: expected}
