import json
import os
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

from everlite import describe_bundle, describe_session, load
from everlite_cli.main import COMMANDS
from support import tiny
from support.commands import COMMAND, everlite, refused
from support.paths import FIXTURES
from support.reference import kl, log_softmax

TEXT = "It was a dark and stormy night; café lights flickered.\n" * 6


def test_run_prints_the_answer_and_keeps_the_rest_to_standard_error(bundle, model):
    options = ["-n", 20, "--temp", 0.8, "--top-k=30", "--seed", 5, "--system", "Be kind.", "--stop", "---"]
    done = everlite("run", bundle, "hello", *options)
    messages = [{"role": "system", "content": "Be kind."}, *tiny.user("hello")]
    assert done.stdout == model.generate(messages, 20, temperature=0.8, top_k=30, seed=5).text + "\n"
    context, statistics = done.stderr.splitlines()
    assert context.startswith("[context of 8192 tokens")
    assert statistics.startswith("[read 43 tokens")


def test_litert_logs_only_with_verbose(bundle):
    assert everlite("run", bundle, "hi", "-n", 1, "-q").stderr == ""
    assert "XNNPACK" in everlite("run", bundle, "hi", "-n", 1, "--verbose").stderr


def test_piped_text_goes_before_the_prompt_however_it_was_saved(bundle, model):
    expected = model.generate(tiny.user("café\nau lait\n\nsum up"), 12).text + "\n"
    for data in ("café\r\nau lait\r\n".encode("utf-8-sig"), "café\nau lait".encode("utf-16")):
        assert everlite("run", bundle, "sum up", "-n", 12, stdin=data).stdout == expected
    assert everlite("run", bundle, "--raw", "-n", 12, stdin=b"Once").stdout == model.generate("Once", 12).text + "\n"


@pytest.mark.filterwarnings("ignore::everlite.ContextWarning")
def test_even_a_quiet_run_warns_of_a_long_prompt_and_says_what_it_forgot(bundle):
    done = everlite("run", bundle, "x" * 200, "-c", 64, "-n", 2, "-q")
    expected = load(bundle, 64).generate(tiny.user("x" * 200), 2)
    warning, forgotten = done.stderr.splitlines()
    assert warning.startswith("everlite: warning: the prompt's 220 new tokens")
    assert forgotten == f'[forgot {expected.forgotten.tokens} tokens; partly gone: message 1 (yours, "{"x" * 30}...")]'
    assert done.stdout == expected.text + "\n"


@pytest.mark.slow
def test_files_go_between_piped_text_and_the_prompt_however_they_were_saved(bundle, model, tmp_path):
    (tmp_path / "a").write_bytes("  café\r\nau lait\r\n".encode("utf-8-sig"))
    (tmp_path / "b").write_bytes("tea\n".encode("utf-16"))
    (tmp_path / "empty").write_text("\n")
    flags = ["-n", 1, "-c", 2048, "--session", "chat"]
    everlite("run", bundle, "-f", "a", "--file", "b", "-f", "-", "sum up", *flags, stdin=b"piped\n", cwd=tmp_path)
    everlite("run", bundle, "-f", "b", *flags, cwd=tmp_path)
    asked = [message["content"] for message in model.restore(tmp_path / "chat").messages[::2]]
    assert asked == ["piped\n\n  café\nau lait\n\ntea\n\nsum up", "tea"]
    refused("run", bundle, "hi", "-f", "empty", saying="empty is empty", cwd=tmp_path)
    refused("run", bundle, "-f", "missing", saying="cannot read missing", cwd=tmp_path)


@pytest.mark.slow
def test_a_context_of_0_is_the_models_limit(make):
    done = everlite("run", make(max_position_embeddings=10000).bundle, "hi", "-n", 1, "-c", 0)
    assert done.stderr.startswith("[context of 10000 tokens")


@pytest.mark.slow
def test_one_answer_does_not_import_the_editor(bundle):
    imports = everlite("run", bundle, "hi", "-n", 1, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "numpy" in imports
    assert "prompt_toolkit" not in imports


def test_a_closed_pipe_ends_an_endless_answer_quietly(bundle):
    command = [*COMMAND, "run", bundle, "hi", "-n", "-1", "-c", "64", "--ignore-stop-tokens"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert len(process.stdout.read(500)) == 500
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.slow
def test_export_list_show_and_rm(make, home):
    path = everlite("export", make().checkpoint).stdout.strip()
    everlite("run", f"{make().checkpoint}:float32", "hi", "-n", 1)
    names = [row["name"] for row in json.loads(everlite("list", "--json").stdout)]
    assert [name.partition(":")[2] for name in names] == ["float32", "int8"]
    shown = json.loads(everlite("show", names[1], "--json").stdout)
    assert (shown["path"], shown["options"]["cache"], shown["layers"]) == (path, "int8", 2)
    assert everlite("rm", names[0]).stdout == f"removed {names[0]}\n"
    assert names[1] in everlite("list").stdout
    everlite("rm", names[1].partition(":")[0])
    assert [path for path in home.rglob("*") if path.is_file()] == []


def test_an_installed_model_of_an_older_release_runs_and_hears_once_of_the_faster_export(home):
    shutil.copytree(FIXTURES / "format-1/bundle", home / "models/acme/old/int8")
    first, second = (everlite("run", "acme/old", "Hello", "-n", 3, "-q") for _ in range(2))
    assert "`everlite rm acme/old:int8` and a new export give a faster one" in first.stderr
    assert "faster" not in second.stderr
    assert first.returncode == second.returncode == 0


def test_bench(bundle):
    rows = json.loads(everlite("bench", bundle, "-p", "8,100", "-n", 4, "-r", 1, "-c", 64, "--json").stdout)
    assert rows[0]["kernels"] == json.loads(everlite("show", bundle, "--json").stdout)["kernels"] != "built-in"
    assert [(row["prompt_tokens"], row["evictions"]) for row in rows] == [(8, 0), (100, 10)]
    assert all(row["prefill_rate"] > 0 and row["decode_rate"] > 0 for row in rows)


def test_eval_scores_the_second_half_of_each_piece(make, model):
    arguments = [make("int8").bundle, "--reference", make().bundle, "--piece", 100, "--json"]
    report = json.loads(everlite("eval", *arguments, stdin=TEXT.encode()).stdout)
    ids, small = model.tokenizer.encode(TEXT), load(make("int8").bundle)
    pieces = [[tiny.BOS, *ids[at + 1 : at + 100]] for at in (0, 100, 200)]
    exact, rough = (np.concatenate([m.session().logits(p)[50:-1] for p in pieces]) for m in (model, small))
    losses = -log_softmax(exact)[np.arange(147), np.concatenate([p[51:] for p in pieces])]
    assert report["tokens_scored"] == 147
    assert report["reference_perplexity"] == pytest.approx(np.exp(losses.mean()), rel=1e-4)
    assert report["kl"] == pytest.approx(kl(exact, rough), rel=0.1)
    assert 0 < report["kl_error"] < report["kl"]
    assert 0.8 < report["same_top_token"] <= 1


def test_eval_draws_a_stream_with_and_without_kept_tokens(bundle, tmp_path):
    flags = ["--stream", "-c", 64, "--reference-keep", 0, "--plot", tmp_path / "loss.svg", "--json"]
    report = json.loads(everlite("eval", bundle, *flags, stdin=TEXT.encode()).stdout)
    picture = ElementTree.parse(tmp_path / "loss.svg")
    first, second = (line.get("points").split() for line in picture.findall("{*}polyline"))
    assert first[:8] == second[:8]  # before the first eviction
    assert first[-8:] != second[-8:]
    assert f"keep 0 (reference): perplexity {report['reference_perplexity']:.2f}" in "".join(
        picture.getroot().itertext()
    )


@pytest.mark.slow
def test_export_takes_calibration_text_in_either_spelling(make, tmp_path):
    (text := tmp_path / "text").write_text(TEXT * 3)
    for flags in (["--calibrate", text], [f"--calibrate={text}"]):
        path = everlite("export", make().checkpoint, *flags, "-o", tmp_path / "b").stdout.strip()
        assert describe_bundle(path).options["calibrate"].startswith("text with sha256")


@pytest.mark.filterwarnings("ignore::everlite.ContextWarning")
@pytest.mark.slow
def test_a_session_file_resumes_a_chat_in_a_new_process(bundle, tmp_path):
    flags = ["--session", tmp_path / "chat", "-c", 64, "-n", 30, "--ignore-stop-tokens"]
    session = load(bundle, 64).session()
    for text in ("hello", "go on", "more"):
        expected = session.generate(tiny.user(text), 30, ignore_stop_tokens=True).text
        assert everlite("run", bundle, text, *flags).stdout.removesuffix("\n") == expected.removesuffix("\n")
    assert session.evictions


@pytest.mark.filterwarnings("ignore::everlite.ContextWarning")
@pytest.mark.slow
def test_a_session_file_brings_its_settings_and_is_read_again_under_others(make, bundle, tmp_path):
    file = tmp_path / "chat"

    def go_on(bundle, *flags):
        stderr = everlite("run", bundle, "go on", "--session", file, "-n", 30, "--ignore-stop-tokens", *flags).stderr
        info = describe_session(file)
        return stderr, (info.context, info.keep, info.drop)

    go_on(bundle, "-c", 64, "--keep", 6)
    stderr, rule = go_on(bundle)
    assert (rule, "read again" in stderr) == ((64, 6, 4), False)
    assert 'message 1 (yours, "go on")' in stderr
    stderr, rule = go_on(bundle)
    assert "more tokens" in stderr and "message 1 " not in stderr
    messages = [*load(bundle, 64, 6).restore(file).messages, *tiny.user("go on")]
    stderr, rule = go_on(bundle, "-c", 512, "-q")
    assert (rule, "read again" in stderr, "forgot" in stderr) == ((512, 6, 32), True, False)
    large = load(bundle, 512, 6)
    assert large.restore(file).messages[-1]["content"] == large.generate(messages, 30, ignore_stop_tokens=True).text
    go_on(bundle, "--drop", 9)
    other = everlite("export", make().checkpoint, "-o", tmp_path / "int8").stdout.strip()
    stderr, rule = go_on(other)
    assert (rule, "another export" in stderr) == ((512, 6, 9), True)
    stranger = tiny.write_checkpoint(tmp_path / "stranger", seed=1)
    refused("run", stranger, "hi", "--session", file, saying="another model")


@pytest.mark.slow
def test_json_is_an_object_or_is_said_to_be_cut_short(scripted):
    done = everlite("run", scripted, "hi", "--json", "-q")
    assert isinstance(json.loads(done.stdout), dict)
    assert done.stderr == ""
    schema = '{"const": "a long string"}'
    for flags in (["--json", "-n", 1], ["--json-schema", schema, "-n", 3], ["--json-schema", schema, "--stop", "long"]):
        done = everlite("run", scripted, "hi", "-q", *flags)
        assert "cut the JSON short" in done.stderr
        assert done.stdout.startswith(("{", '"'))


def test_run_follows_a_json_schema(bundle, tmp_path):
    schema = '{"type": "array", "items": {"enum": ["é", "b"]}, "minItems": 2, "maxItems": 2}'
    (tmp_path / "schema.json").write_text(schema, "utf-8-sig")
    for given in (schema, tmp_path / "schema.json"):
        first, second = json.loads(everlite("run", bundle, "hi", "--json-schema", given).stdout)
        assert {first, second} <= {"é", "b"}


def test_eval_of_a_stream_evicts(bundle, tmp_path):
    (tmp_path / "text").write_text(TEXT)
    report = json.loads(everlite("eval", bundle, tmp_path / "text", "--stream", "-c", 64, "-n", 201, "--json").stdout)
    assert (report["tokens_scored"], report["evictions"]) == (200, 34)


@pytest.mark.parametrize(
    ("arguments", "stdin", "saying"),
    [
        (["rnu"], b"", "did you mean run?"),
        (["run"], b"", "usage: everlite run MODEL"),
        (["run", "MODEL", "hi", "--topp", "1"], b"", "did you mean --top-p?"),
        (["run", "MODEL", "hi", "-n", "many"], b"", "many"),
        (["run", "MODEL", "two", "words"], b"", "in quotes"),
        (["run", "MODEL"], b"\n", "the prompt is empty"),
        (["run", "MODEL"], b"caf\xe9", "not UTF-8 (line 1)"),
        (["run", "MODEL", "hi", "-c", "8", "--keep", "8"], b"", "keep + drop"),
        (["eval", "MODEL"], b"short", "at least 512 are needed"),
        (["eval", "MODEL", "missing.txt"], b"", "cannot read missing.txt"),
        (["show", "acme/absent"], b"", "not an exported model"),
        (["rm", "MODEL"], b"", "`everlite list` shows"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(bundle, arguments, stdin, saying):
    refused(*(bundle if word == "MODEL" else word for word in arguments), stdin=stdin, saying=saying)


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command):
    assert everlite(command, "--help").stdout.startswith(f"usage: everlite {command}")
