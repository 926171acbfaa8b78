"""Agent libraries and lm-eval at their defaults, told only where the server is."""

import json
import os
import subprocess
import sys
from typing import Literal

import numpy as np
import pydantic
import pytest

import everlite
from support.serving import serving

pytestmark = pytest.mark.oracle


class Report(pydantic.BaseModel):
    sky: Literal["wet"]


@pytest.fixture(scope="module")
def server(scripted):
    with serving(scripted, "-t", 1) as running:
        yield running


@pytest.fixture
def weather(server, monkeypatch):
    for name, value in {"OPENAI_BASE_URL": f"{server.url}/v1", "ANTHROPIC_BASE_URL": server.url}.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setenv(name.replace("BASE_URL", "API_KEY"), "unused")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # or it would report to OpenAI

    def weather(city: Literal["Tōkyō"], days: int | None = None) -> str:
        """Looks outside."""
        weather.cities.append(city)
        return "Rain"

    weather.cities = []
    return weather


@pytest.mark.parametrize("model", ["openai:gpt-5", "openai-chat:gpt-4o-mini", "anthropic:any"])
def test_pydantic_ai(weather, model):
    import pydantic_ai

    agent = pydantic_ai.Agent(model, instructions="Be brief.", tools=[weather])
    first = agent.run_sync("Go")
    assert agent.run_stream_sync("Again", message_history=first.all_messages()).get_output() == first.output == "OK"
    assert weather.cities == ["Tōkyō"] * 2
    assert pydantic_ai.Agent(model, output_type=Report).run_sync("Go").output == Report(sky="wet")


def test_openai_agents(weather):
    import asyncio

    import agents

    agent = agents.Agent("Forecaster", instructions="Be brief.", tools=[agents.function_tool(weather)])

    async def outputs():
        whole = await agents.Runner.run(agent, "Go")
        streamed = agents.Runner.run_streamed(agent.clone(output_type=Report), "Go")
        async for _ in streamed.stream_events():
            pass
        return whole.final_output, streamed.final_output

    assert asyncio.run(outputs()) == ("OK", Report(sky="wet"))
    assert weather.cities == ["Tōkyō"] * 2


def test_anthropics_tool_runner(weather):
    import anthropic

    options = {"model": "any", "max_tokens": 200, "messages": [{"role": "user", "content": "Go"}]}
    runner = anthropic.Anthropic().beta.messages.tool_runner(tools=[anthropic.beta_tool(weather)], **options)
    assert (runner.until_done().content[0].text, weather.cities) == ("OK", ["Tōkyō"])


def test_lm_eval_scores_a_task_from_a_file(bundle, model, tmp_path):
    rows = [{"question": f"What is {n} and {n}?", "choices": [str(2 * n), "a cat"], "label": 0} for n in range(3)]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "sums", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "sums.jsonl"}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "doc_to_text": "question"}
    task |= {"doc_to_choice": "choices", "doc_to_target": "label", "metric_list": [{"metric": "acc"}]}
    (tmp_path / "sums.yaml").write_text(json.dumps(task))
    with serving(bundle, "-t", 1) as server:
        command = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--tasks", "sums.yaml"]
        command += ["--model_args", f"model=any,base_url={server.url}/v1/completions", "--log_samples", "-o", "out"]
        environment = os.environ | {"HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (samples,) = tmp_path.glob("out/*/samples_*.jsonl")
    for row, line in zip(rows, samples.read_text().splitlines(), strict=True):
        for choice, (score, _) in zip(row["choices"], json.loads(line)["filtered_resps"], strict=True):
            ids = list(f"{row['question']} {choice}".encode())
            logits = model.session().logits(ids)
            expected = [
                everlite.Logprobs.of(row, token, 0).logprob for row, token in zip(logits, ids[1:], strict=False)
            ]
            assert float(score) == pytest.approx(np.sum(expected[-len(choice) - 1 :]), abs=1e-3)
