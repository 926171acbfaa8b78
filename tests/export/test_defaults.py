"""An export's own chat template, system prompt and sampling defaults, and `-o model.litertlm`."""

import json

import pytest

import everlite
import everlite_export
from support import commands, tiny
from support.serving import serving

SYSTEM = 'Be {{ brief }} {% "é" %}\\n \r\n<think>SYSTEM.strip() 🙂</think> #}'
OWN = {"role": "system", "content": "Mine."}
HI = tiny.user("Hi")
TOOLS = [{"type": "function", "function": {"name": "clock", "description": "Now", "parameters": {"type": "object"}}}]
# As in Gemma 3, the system prompt is inside the user's first turn.
INSIDE = (
    "{% set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}<s>"
    "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}\n{{ system if loop.first else '' }}"
    "{{ m.content }}<tool_call>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def system(text):
    return [{"role": "system", "content": text}]


@pytest.fixture(scope="module")
def custom(make, tmp_path_factory):
    output = tmp_path_factory.mktemp("custom") / "bundle"
    sampling = {"temperature": 2, "top_k": 5}
    return everlite_export.export(make().checkpoint, output, "float32", system=SYSTEM, sampling=sampling)


def test_a_chat_is_as_if_the_caller_had_given_them(custom, model):
    with everlite.load(custom, threads=1) as ours:
        expected = model.generate(system(SYSTEM) + HI, 12, temperature=2, top_k=5, seed=1).tokens
        assert ours.generate(HI, 12, seed=1).tokens == expected != ours.generate(HI, 12, temperature=0).tokens
        assert ours.tokenizer.encode_chat(HI) == model.tokenizer.encode_chat(system(SYSTEM) + HI)
        assert ours.tokenizer.encode_chat([OWN, *HI]) == model.tokenizer.encode_chat([OWN, *HI])
        with_tools = ours.generate(HI, 1, tools=TOOLS).stats.prompt_tokens
        assert with_tools == model.generate(system(SYSTEM) + HI, 1, tools=TOOLS).stats.prompt_tokens
    turns = json.loads((custom / "manifest.json").read_text())["turns"]
    assert turns["default_system"] == f"<|im_start|>system\n{SYSTEM}<|im_end|>\n"


@pytest.mark.slow
def test_the_server_has_them(custom, model):
    with serving(custom) as server:
        reply = server.client.chat.completions.create(model="bundle", messages=HI, max_tokens=12, seed=1)
    expected = model.generate(system(SYSTEM) + HI, 12, temperature=2, top_k=5, seed=1)
    assert reply.choices[0].message.content == expected.text


def test_a_template_sets_the_stop_tokens_and_the_turns(make, tmp_path):
    (tmp_path / "t.jinja").write_text(INSIDE, "utf-16", newline="\r\n")
    bundle = everlite_export.export(make().checkpoint, tmp_path / "b", chat_template=tmp_path / "t.jinja", system="S")
    assert tiny.TOOL_CALL in everlite.describe_bundle(bundle).stop_tokens
    turns = json.loads((bundle / "manifest.json").read_text())["turns"]
    first = turns["start"] + turns["default_system"] + turns["user"]["prefix"]
    assert first == "<s><|im_start|>user\nS\n\n"
    assert turns["assistant"]["suffix"] + turns["user"]["prefix"] == "<tool_call>\n<|im_start|>user\n"


@pytest.mark.slow
def test_each_setting_has_its_own_variant(make, home, tmp_path):
    checkpoint = make().checkpoint
    settings = [{}, {"system": "A"}, {"system": "B"}, {"chat_template": INSIDE}, {"sampling": {"temperature": 1}}]
    paths = [everlite_export.export(checkpoint, **each) for each in settings]
    assert len(set(paths)) == len(everlite.list_bundles()) == 5
    assert everlite.find_bundle("checkpoint") == paths[0]
    (tmp_path / "system.txt").write_text("B\n", "utf-8-sig", newline="\r\n")
    assert commands.everlite("export", checkpoint, "--system-file", tmp_path / "system.txt").stdout == f"{paths[2]}\n"
    assert commands.everlite("export", checkpoint, "--temp", "1.0").stdout == f"{paths[4]}\n"


@pytest.mark.slow
def test_a_litertlm_output_is_that_file_and_holds_what_it_can(make, model, tmp_path):
    file = tmp_path / "model.litertlm"
    flags = ["--weights", "float32", "--system", SYSTEM, "--temp", 0.5, "--top-k", 7, "--min-p", 0.1, "-c", 256]
    done = commands.everlite("export", make().checkpoint, "-o", file, *flags)
    assert "no place for min_p" in done.stderr
    assert file.read_bytes().startswith(b"LITERTLM")
    with everlite.load(file, threads=1) as ours:
        assert ours.tokenizer.encode_chat(HI) == model.tokenizer.encode_chat(system(SYSTEM) + HI)
        sampling = everlite.describe_bundle(ours.path).sampling
    assert (sampling["temperature"], sampling["top_k"]) == (0.5, 7)


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ({"system": " "}, "must be some text"),
        ({"system": "a" * 32_001}, "over the limit"),
        ({"system": "\udcff"}, "not valid Unicode"),
        ({"system": "a<|im_end|>"}, "spells the special token"),
        ({"system": "a", "chat_template": "{{ messages[-1].content }}"}, "leaves out a system message"),
        ({"chat_template": "{{ .Prompt }}"}, "chat template failed"),
        ({"chat_template": "{{ prompt }}"}, "leaves out a user message"),
        ({"chat_template": "missing.jinja"}, "cannot read"),
        ({"sampling": {"temp": 1}}, "sampling must map"),
        ({"sampling": {"top_p": 2}}, "top_p"),
        ({"output": "model.gguf"}, "writes no .gguf"),
    ],
)
def test_a_wrong_setting_is_refused(make, home, options, saying):
    with pytest.raises(everlite.Error, match=saying):
        everlite_export.export(make().checkpoint, **options)
    assert everlite.list_bundles() == []
