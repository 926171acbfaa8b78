"""The chat of `everlite run`, in a pseudo-terminal."""

import os
import pty
import re
import signal
import stat
import subprocess

import pytest

import everlite
from support import dialects, tiny
from support.commands import COMMAND
from support.commands import everlite as command
from support.terminals import PASTE_END, PASTE_START, chat

CODE = "    def f():\n\tif x:\n\n        return 'é'"


def said(model, file, role="user"):
    return [message["content"] for message in model.restore(file).messages if message["role"] == role]


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "chat"


@pytest.mark.parametrize("term", ["xterm", pytest.param("dumb", marks=pytest.mark.slow)])
def test_a_paste_is_one_message(bundle, model, saved, term):
    long = "\n".join(f"  line {number}" for number in range(120))  # more than one read of the terminal
    docstring = '"""A module."""\nimport os'
    cases = [
        (PASTE_START + CODE.replace("\n", "\r") + "\r" + PASTE_END, CODE),
        *((CODE.replace("\n", end), CODE) for end in ("\r", "\n", "\r\n")),
        (PASTE_START + docstring + PASTE_END, docstring),
        ("one\x1b\rtwo", "one\ntwo"),
        (long, long),
    ]
    with chat(bundle, "-n", 1, "-c", 2048, "--session", saved, env={"TERM": term}) as terminal:
        for keys, _ in cases:
            terminal.say(keys)
        terminal.leave()
    assert said(model, saved) == [text for _, text in cases]


@pytest.mark.slow
def test_a_chat_is_cleared_takes_a_fence_and_tells_commands_from_paths(bundle, model, saved):
    with chat(bundle, "-n", 2, "-c", 2048, "--session", saved) as terminal:
        terminal.say("zebra")
        terminal.say("/clear")
        terminal.press('"""/one\r')
        terminal.read(lambda seen: b"..." in seen)
        terminal.say('  two"""')
        assert "did you mean /save?" in terminal.say("/svae it")
        assert "takes nothing after it" in terminal.say("/clear the table")
        assert "/undo" in terminal.say("/help")
        messages = ["/usr/bin/env: what is it?", "/tmp is full", " /svae it", "// a comment"]
        for text in messages:
            terminal.say(text)
        terminal.leave("/exitx\x7f\r")  # with a typo, rubbed out
    assert said(model, saved) == ["/one\n  two", *messages]


def test_ctrl_c_stops_the_answer_and_keeps_the_chat(bundle):
    with chat(bundle, "-n", -1, "-c", 64, "--ignore-stop-tokens", "--on-full", "evict") as terminal:
        for text in ("hello", "more"):
            terminal.press(text + "\r")
            terminal.read(lambda seen: len(seen) > 900)
            terminal.process.send_signal(signal.SIGINT)
            assert re.search(rf'\[forgot \d+ .*\(yours, "{text}"\)', terminal.until_prompt())
        terminal.press("never sent\x03")
        assert "forgot" not in terminal.until_prompt()
        terminal.leave("/bye\r")


@pytest.mark.slow
def test_history_outlives_a_chat_unless_it_is_refused(bundle, model, saved, home):
    with chat(bundle, "-n", 1) as terminal:
        terminal.say("one\rtwo")
        terminal.leave()
    assert stat.S_IMODE((home / "history").stat().st_mode) == 0o600
    with chat(bundle, "-n", 1, "--nohistory") as terminal:
        terminal.say("secret")
        terminal.leave()
    with chat(bundle, "-n", 1, "-c", 2048, "--session", saved) as terminal:
        terminal.press("\x1b[A")
        terminal.read(lambda seen: b"two" in seen)
        terminal.say("")
        terminal.say("three")
        terminal.press("\x12tw")  # Ctrl-R
        terminal.read(lambda seen: b"one" in seen)
        terminal.press("\r\x05!")  # Enter ends the search, and Ctrl-E goes to the end of the line
        terminal.read(lambda seen: b"!" in seen)
        terminal.say("")
        terminal.leave()
    assert said(model, saved) == ["one\ntwo", "three", "one\ntwo!"]
    (home / "history").unlink()
    (home / "history").mkdir()
    with chat(bundle, "-n", 1) as terminal:
        assert "wrote 1" in terminal.say("with nowhere to keep it")


@pytest.mark.slow
def test_set_and_system(bundle, model, saved):
    with chat(bundle, "-c", 2048, "--session", saved) as terminal:
        for line in ("temp 0.9", "parameter num_predict 12", "top-k 30", "seed 5", "min_p 0.5", "min-p default"):
            assert "Set " in terminal.say(f"/set {line}")
        for line, saying in {
            "temp hot": "not a value",
            "temp -1": "temperature must be",
            "n -5": "0 or more",
            "tmep 1": "did you mean temp?",
            "context 64": "--session FILE",
            "json-schema {": "not valid JSON",
        }.items():
            assert saying in terminal.say(f"/set {line}")
        assert re.search(r"temp +0.9\n", terminal.say("/set"))
        terminal.say('/system """Be\rkind."""')
        assert "Be\nkind." in terminal.say("/system")
        terminal.say("hello")
        messages = [{"role": "system", "content": "Be\nkind."}, *tiny.user("hello")]
        expected = model.generate(messages, 12, temperature=0.9, top_k=30, seed=5).text
        assert model.restore(saved).messages == [*messages, {"role": "assistant", "content": expected}]
        terminal.say("/set system Be brief.")
        terminal.say("/set json on")
        assert "cut the JSON short" in terminal.say("again")
    assert said(model, saved, "system") == ["Be brief."]
    assert said(model, saved, "assistant")[1].startswith("{")


@pytest.mark.slow
def test_undo_save_and_load(bundle, tmp_path):
    model = everlite.load(bundle, 128, threads=1)
    expected = model.session()
    for text in ("one", "two", "three"):
        expected.generate(tiny.user(text), 30, ignore_stop_tokens=True)
    assert expected.evictions
    (tmp_path / "notes").write_text("mine")
    with chat(bundle, "-n", 30, "-c", 128, "--ignore-stop-tokens", cwd=tmp_path) as terminal:
        assert "nothing to undo" in terminal.say("/undo")
        for text in ("no", "/undo", "one", "two", "no", "nor this", "/undo", "/undo", "/save 'a chat'", "/clear"):
            assert "everlite:" not in terminal.say(text)
        assert "not a saved session" in terminal.say("/save notes")
        assert "not a saved session" in terminal.say("/load notes")
        assert "cannot read" in terminal.say("/load missing")
        assert "cannot write" in terminal.say("/save notes/x")
        assert "name of a file" in terminal.say("/save")
        assert "Resuming" in terminal.say("/load a chat")
        terminal.say("three")
        terminal.say("/save a chat")
    restored = model.restore(tmp_path / "a chat")
    assert (restored.messages, restored.tokens) == (expected.messages, expected.tokens)
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.slow
def test_undo_of_plain_text(bundle, model, saved):
    with chat(bundle, "--raw", "-n", 5, "-c", 2048, "--session", saved) as terminal:
        for text in ("Once", "never", "/undo"):
            terminal.say(text)
        assert "needs a chat template" in terminal.say("/system Be kind.")
    expected = model.session()
    expected.generate("Once", 5)
    assert model.restore(saved).tokens == expected.tokens


@pytest.mark.slow
def test_a_document_is_read_pinned_and_never_forgotten(bundle, saved, tmp_path):
    (tmp_path / "notes").write_text("The key is under the mat.\n", "utf-16")
    flags = ["-f", tmp_path / "notes", "-n", 8, "-c", 128, "--ignore-stop-tokens", "--session", saved]
    with chat(bundle, *flags) as terminal:
        assert "wrote 8" in terminal.opening
        assert "nothing is pinned" in terminal.say("/unpin")
        assert "Pinned" in terminal.say("/pin")
        pinned = everlite.describe_session(saved).pinned
        terminal.say("a slip")
        terminal.say("/undo")
        assert everlite.describe_session(saved).pinned >= pinned > 40  # the answer may be spelled in other tokens now
        told = "".join(terminal.say(f"question {number}") for number in range(5))
        assert told.count('message 3 (yours, "question 0")') in (1, 2)  # as it is cut, and as it goes
        assert "more tokens" in told
        assert "The key" not in told
        assert "half the context" in terminal.say("/pin")
        assert 'gone: message 1 (yours, "The key is under the mat.")' in terminal.say("/unpin")


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Its template opens a thought, which it ends after HM."""
    source = dialects.TEMPLATES["tagged JSON"].replace("if enable_thinking", "if enable_thinking is not false")
    return dialects.scripted(tmp_path_factory.mktemp("thinker"), source)


@pytest.mark.slow
def test_thoughts_are_dimmed_on_a_terminal_only(thinker):
    with chat(thinker, "-n", 8, "-q") as terminal:
        dimmed = terminal.say("hi")
    assert "".join(re.findall(r"\x1b\[2m(.*?)\x1b\[22m", dimmed)) == "HM"
    assert "\x1b[22m\n\n<tool_call>" in dimmed
    piped = command("run", thinker, "hi", "-n", 8, "-q").stdout
    assert piped.startswith("HM</think>")
    with chat(thinker, "-n", 8, "-q", env={"NO_COLOR": "1"}) as terminal:
        assert piped in terminal.say("hi")


@pytest.mark.slow
def test_redirected_output_gets_the_answers_alone(bundle, model, tmp_path):
    expected = model.generate(tiny.user("hello"), 12).text + "\n"
    with (tmp_path / "log").open("wb") as log, chat(bundle, "-n", 12, stdout=log) as terminal:
        terminal.say("hello")
        terminal.leave()
    assert (tmp_path / "log").read_bytes().decode() == expected
    (tmp_path / "prompt").write_text("hello")
    ours, theirs = pty.openpty()
    words = [*COMMAND, "run", bundle, "-n", "12", "-f", tmp_path / "prompt"]
    assert subprocess.check_output(words, stdin=theirs, timeout=60).decode() == expected
    os.close(ours)
    os.close(theirs)
