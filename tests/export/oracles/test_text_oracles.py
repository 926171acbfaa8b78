"""Tokenizers, templates and generation settings, against what transformers makes of the same files."""

import json

import pytest

import everlite
import everlite_export
from everlite.text.settings import read_text_settings
from everlite.text.tokenizer import Tokenizer
from support import tiny
from support.text_cases import CONFIG, NAMES, PLAIN, TOOL_USE, TOOL_USE_LAYOUTS, TOOLS, named, write

pytestmark = pytest.mark.oracle

VOCABULARY = 4096
USER = {"role": "user", "content": " Regnet es in Köln?\n"}
SYSTEM = {"role": "system", "content": "Answer in a word."}
ANSWER = {"role": "assistant", "content": "Ja."}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A name"}}, "required": ["city"]}
WEATHER = [{"type": "function", "function": TOOLS[0]["function"] | {"parameters": CITY}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": {"city": "Köln"}}}
CALLED = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "name": "weather", "tool_call_id": CALL["id"], "content": '{"rain": true}'}
CHATS = [
    ([USER], {}),
    ([SYSTEM, USER, ANSWER, USER], {}),
    ([USER], {"tools": WEATHER}),
    ([USER, CALLED, RESULT], {"tools": WEATHER}),
    ([USER], {"enable_thinking": True}),
    ([USER], {"enable_thinking": False}),
    ([USER, ANSWER | {"reasoning_content": "It is autumn."}, USER], {}),
]


def both(folder):
    """Our tokenizer as a bundle would hold it, its stop tokens, and transformers' tokenizer."""
    from transformers import PreTrainedTokenizerFast

    settings = read_text_settings(folder / "tokenizer.json", VOCABULARY)
    files = {name: content.decode() for name, content in settings.files.items()}
    ours = Tokenizer(files["tokenizer.json"], files["chat_template.jinja"], settings.special_tokens, VOCABULARY)
    return ours, settings.stop_tokens, PreTrainedTokenizerFast.from_pretrained(folder)


def test_published_templates(data, tmp_path):
    """Each on the tiny tokenizer, so all of a model's own tokens come from its tokenizer_config.json."""
    from jinja2 import TemplateError

    folders = sorted((data / "published").glob("*--*"))
    assert len(folders) >= 19
    for published in folders:
        files = {path.name: path.read_bytes() for path in published.glob("chat_template.jinja")}
        config = NAMES
        if (published / "tokenizer_config.json").exists():
            config = json.loads((published / "tokenizer_config.json").read_bytes())
        ours, stops, theirs = both(write(tmp_path / published.name, files | {"tokenizer_config.json": config}))
        for messages, variables in CHATS:
            try:
                expected = theirs.apply_chat_template(messages, add_generation_prompt=True, **variables)["input_ids"]
            except TemplateError:
                assert RESULT in messages, published.name
                with pytest.raises(everlite.Error, match="refuses these messages"):
                    ours.encode_chat(messages, variables)
            else:
                assert ours.encode_chat(messages, variables) == expected, published.name
        if "gemma-3" in published.name:  # whose eos_token is <eos>
            assert stops == [theirs.convert_tokens_to_ids("<end_of_turn>")]


LAYOUTS = TOOL_USE_LAYOUTS | {
    "a file hides the list": {"tokenizer_config.json": named(tool_use=TOOL_USE), "chat_template.jinja": PLAIN},
    "default in the folder": {"chat_template.jinja": "hidden", "additional_chat_templates/default.jinja": PLAIN},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_named_templates(tmp_path, layout):
    ours, _, theirs = both(write(tmp_path, LAYOUTS[layout]))
    for variables in ({}, {"tools": None}, {"tools": []}, {"tools": TOOLS}):
        expected = theirs.apply_chat_template([USER], add_generation_prompt=True, **variables)["input_ids"]
        assert ours.encode_chat([USER], variables) == expected


def decoder(tokens):
    return {"tokenizer_config.json": CONFIG | {"added_tokens_decoder": tokens}}


LISTINGS = {
    "decoder": decoder({"262": {"content": "<b>", "special": True}, "261": {"content": "<a>", "lstrip": True}}),
    "a gap in the ids": decoder({"270": {"content": "<a>"}}),
    "other flags": decoder({"259": {"content": "<tool_call>", "special": True, "rstrip": True}}),
    "a base token": decoder({"120": {"content": "x", "special": True}, "261": {"content": "<a>"}}),
    "the decoder hides added_tokens.json": decoder({"261": {"content": "<a>"}}) | {"added_tokens.json": {"<b>": 261}},
    "added_tokens.json": {
        "tokenizer_config.json": CONFIG | {"pad_token": "<b>"},
        "added_tokens.json": {"<b>": 262, "<a>": 261},
    },
    "names": {"tokenizer_config.json": CONFIG | {"pad_token": "<a>", "unk_token": "<b>", "image_token": "<c>"}},
    "extra names": {
        "tokenizer_config.json": NAMES | {"extra_special_tokens": {"cue_token": "<c>"}},
        "chat_template.jinja": "{{ cue_token }}!",
    },
    "special_tokens_map.json": {
        "tokenizer_config.json": CONFIG | {"additional_special_tokens": ["<c>"]},
        "special_tokens_map.json": {"bos_token": {"content": "<b>", "lstrip": True}},
    },
}


@pytest.mark.parametrize("listing", LISTINGS)
def test_tokens_that_tokenizer_json_lacks(tmp_path, listing):
    text = "x <a> <b> <c> <tool_call> y"
    ours, _, theirs = both(write(tmp_path, LISTINGS[listing]))
    ids = theirs.encode(text)
    assert ours.encode(text) == ids
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.encode_chat([USER]) == theirs.apply_chat_template([USER], add_generation_prompt=True)["input_ids"]
    assert ids != Tokenizer(json.dumps(tiny.tokenizer_json()), None, {}, VOCABULARY).encode(text)


def test_suppressed_tokens(tmp_path, model):
    import torch
    from transformers import AutoModelForCausalLM

    prompt = tiny.tokens(10)
    usual = model.generate(prompt, 20).tokens
    checkpoint = tiny.write_checkpoint(tmp_path / "checkpoint")
    settings = {"eos_token_id": tiny.IM_END, "begin_suppress_tokens": usual[:1], "suppress_tokens": [*range(0, 300, 2)]}
    tiny.write_json(checkpoint / "generation_config.json", settings)
    theirs = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=20)[0, len(prompt) :].tolist()
    ours = everlite.load(everlite_export.export(checkpoint, tmp_path / "bundle", "float32"), threads=1)
    assert ours.generate(prompt, 20).tokens == expected != usual
