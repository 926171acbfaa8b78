"""Three turns in LiteRT-LM with each published template. What it feeds the model must be transformers' prompt."""

import json
import re

import numpy as np
import pytest

import everlite
import everlite_export
from support import tiny

pytestmark = pytest.mark.oracle
QUESTIONS = [" Is it cold in Zürich?\n", "And {{ now }}?", "Why.strip()? "]
SYSTEM = {"role": "system", "content": " Be brief. "}
LETTERS = list(range(ord("a"), ord("z") + 1))
MARK = "\ue000"
PUBLISHED = {  # -> the token with which the model ends its turn
    "HuggingFaceTB--SmolLM3-3B": "<|im_end|>",
    "LiquidAI--LFM2-1.2B": "<|im_end|>",
    "LiquidAI--LFM2.5-230M": "<|im_end|>",
    "LiquidAI--LFM3-1.7B": "<|im_end|>",
    "Qwen--Qwen2.5-3B-Instruct": "<|im_end|>",
    "Qwen--Qwen3-0.6B": "<|im_end|>",
    "Qwen--Qwen3.5-0.8B": "<|im_end|>",
    "TinyLlama--TinyLlama-1.1B-Chat-v1.0": "</s>",
    "deepseek-ai--DeepSeek-R1-Distill-Qwen-1.5B": "<｜end▁of▁sentence｜>",  # noqa: RUF001
    "google--functiongemma-270m-it": "<end_of_turn>",
    "google--gemma-3-1b-it": "<end_of_turn>",
    "google--gemma-3-4b-it": "<end_of_turn>",
    "google--gemma-3n-E2B-it": "<end_of_turn>",
    "google--gemma-4-E2B-it": "<turn|>",
    "ibm-granite--granite-4.0-tiny": "<|end_of_text|>",
    "ibm-granite--granite-4.1-8b": "<|end_of_text|>",
    "meta-llama--Llama-3.2-3B-Instruct": "<|eot_id|>",
    "microsoft--Phi-4-mini-instruct": "<|end|>",
    "mistralai--Ministral-3-3B-2512": "</s>",
}


def write_checkpoint(folder, template, special_tokens, end):
    """A model that answers with one letter, which depends on all that it has read, and then with `end`.

    No prompt ends in a letter. Only a letter's embedding has channel 0, and only `end` is predicted from it.
    """
    text = json.dumps(tiny.tokenizer_json(), ensure_ascii=False)
    tokenizer = json.loads(text.replace("<s>", special_tokens.get("bos_token", "<s>")))
    added = tokenizer["added_tokens"]
    if end not in [token["content"] for token in added]:
        added.append(added[0] | {"id": added[-1]["id"] + 1, "content": end})
    end_id = next(token["id"] for token in added if token["content"] == end)

    def script(weights):
        for name, values in weights.items():
            if re.search("o_proj|down_proj", name):
                values[0] = 0
        embedding = weights["model.embed_tokens.weight"]
        embedding[:, 0] = 0
        embedding[LETTERS, 0] = 5
        head = weights["lm_head.weight"]
        head[np.setdiff1d(np.arange(len(head)), LETTERS)] = 0
        head[end_id, 0] = 100

    tiny.write_checkpoint(folder, edit=script, tie_word_embeddings=False, eos_token_id=end_id)
    tiny.write_json(folder / "tokenizer.json", tokenizer)
    tiny.write_json(folder / "tokenizer_config.json", special_tokens | {"chat_template": template})
    return folder


def read_published(folder):
    settings = {"bos_token": "<s>", "eos_token": "</s>"}
    if (folder / "tokenizer_config.json").exists():
        settings = json.loads((folder / "tokenizer_config.json").read_text())
    template = settings.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = (folder / "chat_template.jinja").read_text()
    tokens = {name: settings[name] for name in ("bos_token", "eos_token") if settings.get(name)}
    return template, {name: token["content"] if isinstance(token, dict) else token for name, token in tokens.items()}


def test_every_published_template_is_listed(data):
    assert {folder.name for folder in (data / "published").glob("*--*")} == set(PUBLISHED)


@pytest.mark.parametrize("name", PUBLISHED)
def test_litert_lm_feeds_the_templates_prompt(data, tmp_path, name):
    import litert_lm
    from transformers.utils.chat_template_utils import render_jinja_template

    template, special_tokens = read_published(data / "published" / name)
    end = PUBLISHED[name]
    checkpoint = write_checkpoint(tmp_path / "checkpoint", template, special_tokens, end)
    file = everlite_export.export(checkpoint, tmp_path, "float32", format="litertlm", context=2048)
    ours = everlite.load(file, threads=1)

    def prompt(messages, **variables):
        options = special_tokens | variables
        return render_jinja_template([messages], chat_template=template, add_generation_prompt=True, **options)[0][0]

    def encode(text):
        return ours.tokenizer.encode(text, add_special_tokens=False)

    earlier = [*tiny.user("Hi"), {"role": "assistant", "content": "Hello."}]
    chats = [([], {}), ([SYSTEM], {"enable_thinking": False}), (earlier, {"enable_thinking": True})]
    answers = set()
    with litert_lm.Engine(str(file), litert_lm.Backend.CPU(thread_count=1), cache_dir=str(tmp_path)) as engine:
        start = engine.detokenize([engine.bos_token_id]) if engine.bos_token_id is not None else ""
        for preface, variables in chats:
            with engine.create_conversation(messages=preface, extra_context=variables, max_output_tokens=4) as chat:
                history = list(preface)
                held = ""  # the text of LiteRT-LM's cache, which keeps each answer as it was prompted and written
                for question in QUESTIONS:
                    if held:
                        marked = [*history[:-1], {"role": "assistant", "content": MARK}, *tiny.user(question)]
                        expected = prompt(marked, **variables).partition(MARK + end)[2]
                        assert chat.render_message_to_string(question) == expected
                    else:
                        expected = prompt(history + tiny.user(question), **variables)
                        assert start + chat.render_message_to_string(question) == expected
                    held += expected
                    answer = chat.send_message(question)["content"][0]["text"]
                    assert answer == ours.generate(encode(held), 4, temperature=0).text
                    held += answer + end
                    assert chat.token_count == len(encode(held))
                    history += [*tiny.user(question), {"role": "assistant", "content": answer}]
                    answers.add(answer)
    assert len(answers) > 1

    # everlite itself gets the checkpoint's own template back, with its tools.
    tools = [{"type": "function", "function": {"name": "f", "description": "F", "parameters": {"type": "object"}}}]
    assert ours.tokenizer.encode_chat(tiny.user("Hi"), {"tools": tools}) == encode(prompt(tiny.user("Hi"), tools=tools))


def test_a_template_that_no_table_can_stand_for_is_packed_as_it_is(tmp_path):
    import litert_lm

    numbered = "{{ bos_token }}{% for m in messages %}{{ loop.index }}. {{ m.content }}<|im_end|>{% endfor %}"
    checkpoint = write_checkpoint(tmp_path / "checkpoint", numbered, {"bos_token": "<s>"}, "<|im_end|>")
    with pytest.warns(UserWarning, match="packed as it is"):
        file = everlite_export.export(checkpoint, tmp_path, "float32", format="litertlm", context=256)
    with litert_lm.Engine(str(file), cache_dir=str(tmp_path)) as engine, engine.create_conversation() as chat:
        assert chat.render_message_to_string("Hi") == "1. Hi<|im_end|>"
        chat.send_message("Hi")
        assert chat.render_message_to_string("More") == "3. More<|im_end|>"


@pytest.mark.parametrize("name", ["Qwen--Qwen2.5-3B-Instruct", "google--gemma-3-1b-it"])
def test_an_exports_system_prompt_is_as_if_the_caller_gave_it(data, tmp_path, name):
    import litert_lm
    from transformers.utils.chat_template_utils import render_jinja_template

    template, special_tokens = read_published(data / "published" / name)
    checkpoint = write_checkpoint(tmp_path / "checkpoint", template, special_tokens, PUBLISHED[name])
    default = {"role": "system", "content": 'Say "é" <b>{{ a }}.strip()\n\\'}
    file = everlite_export.export(checkpoint, tmp_path / "m.litertlm", "float32", system=default["content"])
    bundle = everlite_export.export(checkpoint, tmp_path / "bundle", "float32", system=default["content"])

    def prompt(source, messages):
        return render_jinja_template([messages], chat_template=source, add_generation_prompt=True, **special_tokens)[0][
            0
        ]

    expected = prompt(template, [default, *tiny.user("Hi")])
    assert prompt((bundle / "chat_template.jinja").read_text(), tiny.user("Hi")) == expected
    turns = json.loads((bundle / "manifest.json").read_text())["turns"]
    parts = [turns["start"], turns["default_system"], turns["user"]["prefix"], "Hi", turns["user"]["suffix"]]
    assert "".join(parts) + turns["answer"] == expected
    with litert_lm.Engine(str(file), litert_lm.Backend.CPU(thread_count=1), cache_dir=str(tmp_path)) as engine:
        start = engine.detokenize([engine.bos_token_id]) if engine.bos_token_id is not None else ""
        for preface, system in [([], default), ([SYSTEM], SYSTEM)]:
            with engine.create_conversation(messages=preface) as chat:
                assert start + chat.render_message_to_string("Hi") == prompt(template, [system, *tiny.user("Hi")])
