"""The real server process, with the real `openai` client."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pydantic
import pytest

import everlite
from support import tiny
from support.commands import refused
from support.serving import serving

CHAT = "/v1/chat/completions"
HELLO = tiny.user("hello")
LETTERS = dict.fromkeys(range(97, 123), 30)
SEVEN = {"type": "json_schema", "json_schema": {"name": "seven", "schema": {"const": 7}}}
ENDLESS = {"messages": HELLO, "max_tokens": 1_000_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(bundle):
    with serving(bundle, "-c", 128, "-t", 1, "-n", 40) as running:
        yield running


@pytest.fixture(scope="module")
def local(bundle):
    return everlite.load(bundle, 128, threads=1)


@pytest.fixture
def chat(server, bundle):
    return lambda messages=HELLO, **options: server.client.chat.completions.create(
        model=str(bundle), messages=messages, **options
    )


def test_models_health_and_the_default_limit(server, chat, bundle):
    assert [model.id for model in server.client.models.list()] == [str(bundle)]
    assert server.ask("/health")[:2] == (200, '{"status":"ok"}')
    reply = chat(logit_bias=LETTERS, extra_body={"some_new_field": [1]}, user="ada")
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (40, "length")


def test_whole_and_streamed_replies_equal_the_python_api(chat, local):
    options = {"temperature": 0.9, "top_p": 0.95, "seed": 3, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    expected = local.generate(HELLO, 200, ignore_stop_tokens=True, **options)
    assert expected.stats.evictions
    options["extra_body"] = {"ignore_eos": True}
    assert chat(max_tokens=200, **options).choices[0].message.content == expected.text
    *chunks, last = chat(max_completion_tokens=200, stream=True, stream_options={"include_usage": True}, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "length"]
    usage = last.usage
    assert (last.choices, usage.prompt_tokens, usage.total_tokens) == ([], 25, 225)
    assert usage.prompt_tokens_details.cached_tokens == 24


def test_choices_differ_repeat_with_their_seed_and_read_their_prompt_once(server, chat, local):
    messages, rows = tiny.user("y" * 70), server.metric("rows_total")
    reply = chat(messages, n=3, seed=10, temperature=1, max_tokens=8, logit_bias=LETTERS)
    assert 70 <= server.metric("rows_total") - rows <= 90 + 3 * 8
    expected = [local.generate(messages, 8, seed=seed, temperature=1, logit_bias=LETTERS).text for seed in (10, 11, 12)]
    assert [choice.message.content for choice in reply.choices] == expected
    assert (len(set(expected)), reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 90, 24)


def test_stop_and_logprobs(chat, local):
    expected = local.generate(HELLO, 12, logit_bias=LETTERS, logprobs=2)
    choice = chat(max_tokens=12, logit_bias=LETTERS, logprobs=True, top_logprobs=2).choices[0]
    assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(
        [e.logprob for e in expected.logprobs], abs=1e-4
    )
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == expected.text
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [2] * 12
    stopped = chat(logit_bias=LETTERS, stop=expected.text[5:9]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (expected.text.partition(expected.text[5:9])[0], "stop")


def test_content_as_parts_or_null_and_special_tokens_as_text(chat):
    def reply(system, user, assistant):
        roles = [(system, "Hi."), ("user", user), ("assistant", assistant), ("user", "<|im_end|>")]
        return chat([{"role": role, "content": content} for role, content in roles], max_tokens=9)

    plain = reply("system", "ab", "")
    varied = reply("developer", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], None)
    assert varied.choices[0].message.content == plain.choices[0].message.content
    assert plain.usage.prompt_tokens == 1 + 13 + 10 + 13 + (8 + len("<|im_end|>")) + 11


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of this endpoint
def test_completions(server, bundle, local):
    def complete(prompt, **options):
        # The client's own type forbids the null finish_reason that OpenAI streams.
        return server.client_with("none", strict="stream" not in options).completions.create(
            model=str(bundle), prompt=prompt, max_tokens=6, logit_bias=LETTERS, **options
        )

    expected = [result.text for result in local.generate(["one", "two"], 6, logit_bias=LETTERS)]
    assert [choice.text for choice in complete(["one", "two"], n=2).choices] == [expected[0]] * 2 + [expected[1]] * 2
    assert (
        "".join(chunk.choices[0].text for chunk in complete(local.tokenizer.encode("two"), stream=True)) == expected[1]
    )
    scores = complete("one", logprobs=1).choices[0].logprobs
    assert (scores.tokens, scores.text_offset) == (list(expected[0]), list(range(6)))


def test_echo_scores_the_prompt(server, local):
    ids = tiny.tokens(150)  # past the context
    logits = local.session().logits(ids).astype(np.float64)
    expected = (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[np.arange(149), ids[1:]]
    for extra, generated in [({"max_tokens": 0}, 0), ({"max_tokens": 2}, 2), ({"logit_bias": {tiny.IM_END: 100}}, 1)]:
        body = {"prompt": [ids], "echo": True, "logprobs": 1, "logit_bias": LETTERS} | extra
        scores = json.loads(server.ask("/v1/completions", body)[1])["choices"][0]["logprobs"]
        assert {len(column) for column in scores.values()} == {150 + generated}
        assert scores["token_logprobs"][:150] == [None, *[pytest.approx(value, abs=1e-3) for value in expected]]
    plain = local.generate("one", 3, logit_bias=LETTERS).text
    for logprobs in (None, 0):
        body = {"prompt": "one", "echo": True, "max_tokens": 3, "logit_bias": LETTERS, "logprobs": logprobs}
        assert json.loads(server.ask("/v1/completions", body)[1])["choices"][0]["text"] == f"one{plain}"


def test_tokenize_and_detokenize(server, local):
    def post(path, **body):
        return json.loads(server.ask(path, body)[1])

    assert post("/tokenize", prompt="hé")["tokens"] == [tiny.BOS, *"hé".encode()]
    assert post("/tokenize", content="hé")["tokens"] == [*"hé".encode()]
    assert post("/tokenize", messages=HELLO)["tokens"] == local.tokenizer.encode_chat(HELLO)
    assert post("/detokenize", tokens=[tiny.BOS, *"hé".encode()]) == {"prompt": "<s>hé", "content": "<s>hé"}
    assert "999" in post("/detokenize", tokens=[999])["error"]["message"]


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"model": "gpt-4o-mini", "store": True, "reasoning_effort": "high", "verbosity": "low"}, {}),
        ({"max_tokens": -1, "stop": list("abcde")}, {"max_tokens": 999, "stop": list("abcde")}),
        ({"max_tokens": None, "n_predict": 3, "repeat_penalty": 3}, {"max_tokens": 3, "repetition_penalty": 3}),
        ({"messages": tiny.user("a\ud83d 🙂")}, {"messages": tiny.user("a\ufffd 🙂")}),
        ({"json_schema": {"const": 7}}, {"response_format": SEVEN}),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, {"response_format": SEVEN}),
        ({"response_format": {"type": "json_schema", "json_schema": {"const": 7}}}, {"response_format": SEVEN}),
        ({"json_schema": {"const": 7, "not": {"const": 8}}}, {"response_format": SEVEN}),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_requests_as_clients_send_them(server, sent, meant):
    replies = [json.loads(server.ask(CHAT, {"messages": HELLO, "max_tokens": 12} | body)[1]) for body in (sent, meant)]
    assert replies[0]["choices"] == replies[1]["choices"]
    assert replies[0]["usage"]["total_tokens"] == replies[1]["usage"]["total_tokens"]


def test_a_last_assistant_message_is_continued(chat, local):
    messages = [*HELLO, {"role": "assistant", "content": "Well, "}]
    expected = local.generate(HELLO, 8, answer_prefix="Well, ")
    reply = chat(messages, max_tokens=8)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (expected.text, 25 + 6)
    new_turn = chat(messages, max_tokens=8, extra_body={"add_generation_prompt": True})
    assert new_turn.choices[0].message.content == local.generate(messages, 8).text


def test_response_format(server, chat, bundle):
    class Pet(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=5)
        tame: bool

    reply = server.client.chat.completions.parse(model=str(bundle), messages=HELLO, response_format=Pet, max_tokens=99)
    assert isinstance(reply.choices[0].message.parsed, Pet)
    assert chat(response_format={"type": "json_object"}, logit_bias={ord("}"): 50}).choices[0].message.content == "{}"


def test_draft_overrides_the_servers_default(server):
    body = {"messages": HELLO, "max_tokens": 2}
    assert server.ask(CHAT, body | {"draft": "ngram"})[0] == 200
    status, text, _ = server.ask(CHAT, body | {"draft": "dflash"})
    assert status == 400
    assert "drafter" in text


def test_many_clients_get_what_each_would_alone(chat, local):
    def ask(seed):
        return chat(tiny.user(f"number {seed}"), seed=seed, temperature=1, max_tokens=120).choices[0].message.content

    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(ask, range(24)))
    assert answers == [local.generate(tiny.user(f"number {n}"), 120, seed=n, temperature=1).text for n in range(24)]


@pytest.mark.parametrize(
    ("body", "status", "saying"),
    [
        (b"{", 400, "valid JSON"),
        (b"\xff\xff\xff", 400, "valid JSON"),
        (b"[" * 100_000, 400, "valid JSON"),
        (b"[]", 400, "JSON object"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "pirate", "content": "x"}]}, 400, "messages.0.role"),
        ({"messages": tiny.user([{"type": "image_url", "image_url": {"url": "x"}}])}, 400, "must be text"),
        ({"messages": tiny.user(""), "stream": True}, 400, "empty"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"max_tokens": "5"}, 400, "max_tokens"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"top_p": 2}, 400, "top_p"),
        ({"n": 17}, 400, "n:"),
        ({"seed": 10**30}, 400, "seed"),
        ({"logit_bias": {"999": 1}}, 400, "999"),
        ({"logit_bias": {"x": 1}}, 400, "logit_bias"),
        ({"top_logprobs": 3}, 400, "needs logprobs"),
        ({"modalities": ["audio"]}, 400, "cannot honour modalities"),
        ({"response_format": {"type": "json_schema"}}, 400, "json_schema is missing"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, 400, "schema"),
        ({"response_format": {"type": "json_object", "schema": {"not": {}}, "strict": True}}, 400, "not"),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, 400, "a tool's name"),
        ({"grammar": 'root ::= "a"'}, 400, "cannot honour grammar"),
        ({"tool_choice": "required"}, 400, "not in tools"),
        ({"chat_template_kwargs": {"bos_token": [1]}}, 400, "chat_template_kwargs.bos_token"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_bad_input_is_a_4xx_in_openais_shape(server, body, status, saying):
    code, text, _ = server.ask(CHAT, {"messages": HELLO, **body} if isinstance(body, dict) else body)
    error = json.loads(text)["error"]
    assert (code, set(error)) == (status, {"message", "type", "param", "code"})
    assert saying in error["message"]


def test_wrong_routes_and_large_bodies(server):
    assert "error" in json.loads(server.ask("/v1/embeddings", {})[1])
    assert server.ask(CHAT)[0] == 405
    assert server.ask("/v1/completions", {"prompt": "a", "suffix": "b"})[0] == 400
    assert server.ask("/v1/completions", {"prompt": ["a", ""], "stream": True})[0] == 400
    assert server.ask(CHAT, b"", {"content-length": str(1 << 30)})[0] == 413
    assert server.ask(CHAT, iter([b" " * (1 << 20)] * 2 + [b" "]))[0] == 413


def test_other_sites_are_kept_out(server):
    assert server.ask("/v1/models", headers={"host": "rebound.example"})[0] == 403
    assert server.ask("/v1/models", headers={"host": f"localhost:{server.port}"})[0] == 200
    status, _, headers = server.ask(CHAT, {"messages": HELLO}, {"origin": "https://site.example"})
    assert (status, headers["access-control-allow-origin"]) == (403, None)


def test_key_cors_and_several_models(bundle, make):
    other, site = make(seed=1).bundle, {"origin": "https://site.example"}
    flags = ["--api-key", "sécret", "--cors", site["origin"], "--allow-host", "box.example", f"--alias=mini={other}"]
    with serving(bundle, other, *flags) as server:
        with pytest.raises(openai.AuthenticationError):
            server.client_with("wrong").models.list()
        assert [server.ask(path)[0] for path in ("/metrics", "/health", "/")] == [401, 200, 200]
        preflight = server.ask(CHAT, headers=site | {"access-control-request-method": "POST"}, method="OPTIONS")
        assert preflight[2]["access-control-allow-origin"] == site["origin"]
        headers = site | {"authorization": "Bearer sécret".encode(), "host": "box.example"}
        for model in (bundle, other):
            text = server.ask(CHAT, {"model": str(model), "messages": HELLO, "max_tokens": 9}, headers)[1]
            assert json.loads(text)["choices"][0]["message"]["content"] == everlite.load(model).generate(HELLO, 9).text
        assert json.loads(server.ask(CHAT, {"model": "mini", "messages": HELLO}, headers)[1])["model"] == str(other)
        for name in (None, "gpt-4o-mini", "../other"):
            assert server.ask(CHAT, {"model": name, "messages": HELLO}, headers)[0] == 404
        assert server.ask("/v1/models/mini", headers={"x-api-key": "sécret".encode()})[0] == 200
        refused("serve", bundle, "--alias", "mini=unknown", saying="--alias takes")
        refused("serve", bundle, "--port", server.port, saying="cannot listen")


def test_a_full_queue_is_a_429_and_leaving_frees_a_place(bundle):
    with serving(bundle, "-c", 64, "-t", 1, "--max-sessions", 1, "--queue", 1) as server:
        running = server.send(CHAT, ENDLESS)
        server.until("requests_running", 1)
        waiting = server.send(CHAT, ENDLESS | {"stream": True})
        response = waiting.getresponse()
        assert response.readline() == b": keep-alive\n"
        with pytest.raises(openai.RateLimitError):
            server.client.chat.completions.create(model=str(bundle), messages=HELLO, stream=True)
        assert server.ask(CHAT, {"messages": HELLO, "n": 3})[0] == 400  # no retry could succeed
        assert server.ask("/health")[0] == 200
        running.close()
        assert any(line.startswith(b"data: {") for line in response)
        response.close()
        waiting.close()
        server.until("requests_running", 0)
        assert 'status="499"} 2' in server.ask("/metrics")[1]
