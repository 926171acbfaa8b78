"""What an export makes of a checkpoint's tokenizer, templates and generation settings."""

import json
import shutil

import pytest

import everlite
import everlite_export
from everlite.format import manifest
from everlite.text.settings import FILES, read_text_settings
from support import tiny
from support.text_cases import CONFIG, NAMES, PLAIN, TOOL_USE, TOOL_USE_LAYOUTS, TOOLS, named, tokenizer_with, write

HELLO = tiny.user("Hello")


def read(folder, files, overlay=None, vocabulary=tiny.VOCABULARY):
    checkpoint = write(folder / "checkpoint", files)
    adapter = None
    if overlay is not None:
        adapter = write(folder / "adapter", {"tokenizer.json": None} | overlay)
    return read_text_settings(checkpoint / "tokenizer.json", vocabulary, adapter)


def rendered(settings, **variables):
    return settings.tokenizer.decode(settings.tokenizer.encode_chat(HELLO, variables), skip_special_tokens=False)


def exported(folder, files, **options):
    checkpoint = write(tiny.write_checkpoint(folder / "checkpoint", **options), files)
    return everlite.load(everlite_export.export(checkpoint, folder / "bundle", "float32"), threads=1)


def with_file(bundle, folder, name, content):
    """A copy of the bundle with a file as an earlier release would have written it."""
    shutil.copytree(bundle, folder)
    (folder / name).write_bytes(content)
    fields = json.loads((folder / manifest.MANIFEST).read_text())
    fields["files"][name] = vars(manifest.listed(folder)[name])
    tiny.write_json(folder / manifest.MANIFEST, fields)
    return everlite.load(folder, threads=1)


def test_files_that_agree_are_kept_byte_for_byte(tmp_path):
    spec = tiny.tokenizer_json()
    decoder = {token["id"]: {k: v for k, v in token.items() if k != "id"} for token in spec["added_tokens"]}
    own = {
        "tokenizer.json": json.dumps(spec, indent=3).encode("utf-8-sig"),
        "chat_template.jinja": "é\r\n{{ messages }}\n".encode("utf-8-sig"),
    }
    others = {"tokenizer_config.json": CONFIG | {"added_tokens_decoder": decoder, "add_bos_token": True}}
    assert read(tmp_path, own | others).files == own


@pytest.mark.parametrize("layout", TOOL_USE_LAYOUTS)
def test_tools_choose_the_tool_use_template(tmp_path, layout):
    assert set(TOOL_USE_LAYOUTS[layout]) <= set(FILES)
    settings = read(tmp_path, TOOL_USE_LAYOUTS[layout])
    assert rendered(settings) == "1 plain: Hello\n"
    assert rendered(settings, tools=TOOLS) == "\nweather!\n  "


def test_a_missing_or_broken_template_fails_alone(tmp_path):
    settings = read(tmp_path / "a", {"tokenizer_config.json": named(tool_use=TOOL_USE)})
    assert "weather" in rendered(settings, tools=TOOLS)
    with pytest.raises(everlite.Error, match="for tool use only"):
        rendered(settings)
    settings = read(tmp_path / "b", {"tokenizer_config.json": named(default=PLAIN, tool_use="{% if %}")})
    assert "plain" in rendered(settings)
    with pytest.raises(everlite.Error, match="tool_use template does not compile"):
        rendered(settings, tools=TOOLS)


@pytest.mark.parametrize("content", ["m.content", "m.content | selectattr('text') | map(attribute='text') | join"])
def test_a_processors_template(tmp_path, content):
    files = {"chat_template.json": {"chat_template": "{% for m in messages %}[{{ " + content + " }}]{% endfor %}"}}
    assert rendered(read(tmp_path / "a", files)) == "[Hello]"
    assert "<|im_start|>" in rendered(read(tmp_path / "b", files | {"tokenizer_config.json": CONFIG}))


@pytest.mark.parametrize(
    ("turn", "stops"),
    [
        ("{{ m.content }}<|im_end|>\n<s>", [tiny.IM_END]),
        ("{{ m.content }} \n{{ '</' + 'think>' }}", [tiny.END_THINK]),
        ("<|im_start|>{{ m.content }}\n", [tiny.IM_START]),  # only the next turn's marker ends an answer
        ("{{ m.content }}{{ '<|im_end|>' if loop.last else '<s>' }}", [tiny.IM_END]),
        ("{{ m.content }}{{ '<|im_end|>' if m.role == 'user' else '<s>' }}", [tiny.BOS]),
        ("### {{ m.role }}: {{ m.content }}\n", []),
        ("{{ raise_exception('no') }}<|im_end|>", []),
    ],
)
def test_the_end_of_a_turn_is_learnt_from_the_template(tmp_path, turn, stops):
    files = {"chat_template.jinja": "{% for m in messages %}" + turn + "{% endfor %}"}
    assert read(tmp_path, files).stop_tokens == stops


def test_a_wrapper_keeps_its_end_token_in_text_config(tmp_path):
    config = {"eos_token_id": None, "text_config": {"eos_token_id": [3, 4]}}
    assert read(tmp_path / "a", {"config.json": config}).stop_tokens == [3, 4]
    assert read(tmp_path / "b", {"config.json": config, "generation_config.json": {"top_k": 2}}).stop_tokens == [3, 4]
    assert read(tmp_path / "c", {"config.json": config | {"eos_token_id": 5}}).stop_tokens == [5]


def test_tokens_listed_elsewhere_are_folded_into_the_tokenizer(tmp_path):
    decoder = {"262": {"content": "<b>", "special": True}, "261": {"content": "<a>"}}
    settings = read(tmp_path, {"tokenizer_config.json": CONFIG | {"added_tokens_decoder": decoder}})
    added = json.loads(settings.files["tokenizer.json"])["added_tokens"]
    assert added[:5] == tiny.tokenizer_json()["added_tokens"]
    assert [(t["id"], t["content"], t["special"]) for t in added[5:]] == [(261, "<a>", False), (262, "<b>", True)]


def test_a_tokenizer_larger_than_the_model(tmp_path):
    spec = tokenizer_with("<picture>", "[sound]")
    model = exported(tmp_path, {"tokenizer.json": spec}, vocab_size=261)
    assert json.loads((model.path / "tokenizer.json").read_text()) == tiny.tokenizer_json()
    older = with_file(model.path, tmp_path / "older", "tokenizer.json", json.dumps(spec).encode())
    text = "<picture>[sound]"
    for each in (model, older):
        assert each.tokenizer.encode(text) == [tiny.BOS, *text.encode()]
        assert each.generate(tiny.user(text), json_schema={"const": text}).text == json.dumps(text)


def test_a_template_that_needs_a_token_the_model_lacks(tmp_path):
    files = {"tokenizer.json": tokenizer_with("[turn]"), "chat_template.jinja": "[turn]{{ messages[0].content }}"}
    model = exported(tmp_path, files, vocab_size=261)
    assert model.generate("Hello", json_schema={"const": "[turn]"}).text == '"[turn]"'
    with pytest.raises(everlite.Error, match=r"needs token 261 \('\[turn\]'\), and the model has only 261"):
        model.generate(HELLO)


def test_suppressed_tokens(tmp_path, model):
    endless = {"ignore_stop_tokens": True}
    first, *rest = model.generate([1, 2], 8, **endless).tokens
    banned = sorted(set(rest) - {first})
    generation = {"suppress_tokens": [*banned, 9999], "begin_suppress_tokens": [first]}
    own = exported(tmp_path, {"generation_config.json": generation})
    assert everlite.describe_bundle(own.path).format_version == 1
    assert not set(banned) & set(own.generate([1, 2], 200, temperature=5, seed=0, **endless).tokens)
    tokens = own.generate([1, 2], 3, logit_bias={banned[0]: 200, first: 100}, **endless).tokens
    assert tokens[0] not in (first, banned[0])
    assert tokens[1:] == [first, first]
    assert own.generate([1], 1, answer_prefix="\2", **endless).tokens == [first]


BASE = {
    "chat_template.jinja": tiny.TEMPLATE,
    "tokenizer_config.json": NAMES | {"added_tokens_decoder": {"261": {"content": "<base>"}}},
    "generation_config.json": {"eos_token_id": 7, "do_sample": True, "top_k": 5},
}


def test_an_adapter_with_no_text_files_changes_nothing(tmp_path):
    plain = vars(read(tmp_path / "a", BASE))
    adapted = vars(read(tmp_path / "b", BASE, overlay={"adapter_config.json": {}}))
    assert adapted | {"tokenizer": None} == plain | {"tokenizer": None}


def test_an_adapters_text_files_win(tmp_path):
    own = {"eos_token": "<end>", "chat_template": "{{ bos_token }}Q: {{ messages[0].content }}"}
    overlay = {
        "tokenizer.json": tokenizer_with("<end>", special=True),
        "tokenizer_config.json": own,
        "generation_config.json": {"suppress_tokens": [9]},
    }
    settings = read(tmp_path, BASE, overlay)
    assert rendered(settings) == "Q: Hello"
    assert settings.tokenizer.encode("<end><base>", add_special_tokens=False) == [261, *b"<base>"]
    assert settings.stop_tokens == [7, 261]
    assert (settings.sampling, settings.suppress_tokens) == (manifest.SamplingDefaults(), [9])


def test_what_an_adapter_lacks_comes_from_the_checkpoint(tmp_path):
    settings = read(tmp_path / "a", BASE, {"chat_template.jinja": "{{ bos_token }}<base>"})
    assert settings.tokenizer.encode_chat(HELLO) == [tiny.BOS, 261]
    assert settings.sampling.top_k == 5
    settings = read(tmp_path / "b", BASE, {"tokenizer.json": tokenizer_with("<own>")})
    assert rendered(settings).startswith("<s><|im_start|>user")
    assert settings.tokenizer.encode("<own><base>", add_special_tokens=False) == [261, *b"<base>"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("chat_template.jinja", "\nGrüß".encode("latin-1"), r"chat_template.jinja is not UTF-8 \(line 2\)"),
        ("chat_template.jinja", "Hi".encode("utf-16"), "not UTF-8"),
        ("additional_chat_templates/tool_use.jinja", "é".encode("latin-1"), "tool_use.jinja is not UTF-8"),
        ("tokenizer.json", '{"é": 1}'.encode("latin-1"), "tokenizer.json is not UTF-8"),
        ("tokenizer_config.json", {"chat_template": "\ud800"}, "not valid Unicode"),
        ("tokenizer_config.json", {"chat_template": 5}, "must be a string"),
        ("tokenizer_config.json", {"added_tokens_decoder": []}, "must map ids to tokens"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"1": {}}}, r"decoder\.1: .*missing.*`content`"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"one": "a"}}, "not a whole number"),
        ("added_tokens.json", {"<a>": None}, "not a whole number"),
        ("generation_config.json", {"suppress_tokens": ["a"]}, "suppress_tokens must be a list of token ids"),
    ],
)
def test_bad_files(tmp_path, name, content, message):
    with pytest.raises(everlite.Error, match=message):
        read(tmp_path, {name: content})


def test_a_bundle_with_a_latin1_template_still_opens(bundle, tmp_path):
    model = with_file(bundle, tmp_path / "older", "chat_template.jinja", f"é{tiny.TEMPLATE}".encode("latin-1"))
    assert model.generate(HELLO, 2, ignore_stop_tokens=True).tokens
