"""Bad audio files, the command, and the server's speech routes."""

import base64
import dataclasses
import io
import json
import re
import select
import signal
import subprocess
import sys
from types import SimpleNamespace

import av
import numpy as np
import openai
import openai.types.realtime
import pydantic
import pytest
import soundfile
import soxr
import websockets
import websockets.sync.client

import everlite
import everlite_export
from everlite_cli import cues, listening, transcripts
from support import detectors, tiny_whisper
from support.commands import COMMAND, refused
from support.commands import everlite as command
from support.paths import ROOT
from support.realtime import connect, until
from support.recordings import read, written
from support.serving import serving
from support.tiny_speech import sound

PCM = (sound(5, 2) * 32768).astype(np.int16)
TALK = (detectors.bursts(1, 2, 1.5, 1.2, 0.4, 1, 2) * 32767).astype(np.int16)


def test_bad_files(tmp_path):
    soundfile.write(tmp_path / "nan.wav", np.array([0, np.nan]), 16000, "FLOAT")
    soundfile.write(tmp_path / "none.wav", np.zeros(0), 16000)
    (tmp_path / "other.wav").write_bytes(written())
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.mp3").write_text("hello " * 500)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
    sayings = {"nan.wav": "NaN", "none.wav": "no samples", "empty.wav": "is empty", "text.mp3": "is not WAV"}
    for name, saying in (sayings | {"list.wav": "is not WAV", "missing.wav": "cannot read"}).items():
        with pytest.raises(everlite.Error, match=saying):
            read(tmp_path / name)


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    soundfile.write(path := tmp_path_factory.mktemp("audio") / "a tälk.wav", PCM, 16000)
    return path


def test_files_standard_input_and_live_samples_agree(speech, ears, talk):
    expected, words = ears.transcribe(PCM), ("transcribe", speech().bundle)
    piped = talk.read_bytes()[:40] + b"\xff" * 4 + talk.read_bytes()[44:]  # its length unknown, as FFmpeg pipes it
    assert command(*words, stdin=piped).stdout == expected.text + "\n"
    assert command(*words, "--raw", 16000, stdin=PCM.tobytes()).stdout == expected.text + "\n"
    report = json.loads(command(*words, talk, "--format", "json").stdout)
    assert (report["tokens"], report["words"][0]["end"]) == (expected.tokens, expected.words[0].end)


@pytest.fixture(scope="module")
def utterances(detecting):
    with everlite.load(detecting, threads=1) as model:
        return everlite.Listener(model).push(TALK)


def test_a_pipe_gets_each_utterance_before_the_input_ends(detecting, utterances):
    words = [*COMMAND, "transcribe", detecting, "--raw=16000", "-t=1"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for half, utterance in zip(np.split(TALK, [65000]), utterances, strict=True):
            process.stdin.write(half.tobytes())
            process.stdin.flush()
            assert select.select([process.stdout], [], [], 120)[0]
            assert process.stdout.readline().decode() == utterance.text + "\n"
        process.send_signal(signal.SIGINT)
        assert (process.stdout.read(), process.wait()) == (b"", 0)


def test_live_formats(utterances):
    def pieces(kind):
        output = transcripts.LiveFormat(kind, word_by_word=False)
        assert output.of(dataclasses.replace(utterances[0], transcript=None)) == ""
        return [output.opening, *map(output.of, utterances), output.closing]

    records = [json.loads(piece) for piece in pieces("json")[1:-1]]
    assert [(record["start"], record["text"]) for record in records] == [(said.start, said.text) for said in utterances]
    segments = [segment for utterance in utterances for segment in utterance.transcript.segments]
    assert [row["start_time"] for row in json.loads("".join(pieces("seglst")))] == [span.start for span in segments]
    expected = [cue.start for utterance in utterances for cue in cues.cues(utterance.transcript)]
    for kind in ("srt", "vtt"):
        assert all(piece.endswith("\n\n") for piece in pieces(kind)[1:-1])
        with av.open(io.BytesIO("".join(pieces(kind)).encode())) as container:
            starts = [packet.pts / 1000 for packet in container.demux() if packet.size]
        assert starts == pytest.approx(expected, abs=1e-3)
    numbers = re.findall(r"^(\d+)\n.* --> ", "".join(pieces("srt")), re.MULTILINE)
    assert list(map(int, numbers)) == list(range(1, len(expected) + 1))
    terminal = transcripts.LiveFormat("text", word_by_word=True)
    assert terminal.of(everlite.Utterance(0, 1, "a b", " b", None)) == " b"
    assert terminal.of(utterances[0]) == utterances[0].text + "\n"


def test_one_bad_file_loses_no_other(speech, talk, tmp_path):
    (tmp_path / "bad.wav").write_text("no")
    rows = ["other 1 0 9 - - x", "talk 1 0 2 - - ann", "talk 1 2 3 - - bo"]
    (tmp_path / "who.rttm").write_text("".join(f"SPEAKER {row}\n" for row in rows))
    (tmp_path / "talk.wav").write_bytes(talk.read_bytes())
    words = "transcribe", speech().bundle, tmp_path / "bad.wav", tmp_path / "talk.wav"
    done = command(*words, "-f", "srt", "-o", tmp_path / "out", status=2)
    assert "bad.wav" in done.stderr and [path.name for path in (tmp_path / "out").iterdir()] == ["talk.srt"]
    segments = json.loads(command(*words, "-f", "seglst", "--speakers", tmp_path / "who.rttm", status=2).stdout)
    assert {(segment["session_id"], segment["speaker"]) for segment in segments} == {("talk", "ann"), ("talk", "bo")}


@pytest.mark.parametrize(
    ("name", "flags", "kind"),
    [
        ("talk.srt", [], "srt"),
        pytest.param("new/Talk.VTT", [], "vtt", marks=pytest.mark.slow),
        pytest.param("talk.txt", ["-f", "text"], "text", marks=pytest.mark.slow),
        pytest.param("talk.json", [], "json", marks=pytest.mark.slow),
        pytest.param("talk.json", ["-f", "seglst"], "seglst", marks=pytest.mark.slow),
    ],
)
def test_the_output_is_a_file_in_the_format_of_its_name(speech, ears, talk, tmp_path, name, flags, kind):
    assert command("transcribe", speech().bundle, talk, "-o", tmp_path / name, *flags).stdout == ""
    expected = transcripts.formatted(talk.stem if kind == "seglst" else str(talk), ears.transcribe(PCM), kind)
    assert (tmp_path / name).read_text("utf-8") == expected


@pytest.mark.slow
def test_an_output_file_loses_nothing(speech, talk, tmp_path):
    words = "transcribe", speech().bundle
    (tmp_path / "bad.wav").write_text("no")
    (tmp_path / "old.srt").write_text("old")
    (tmp_path / "sound.txt").write_bytes(talk.read_bytes())
    (tmp_path / "link.srt").symlink_to(tmp_path / "sound.txt")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for arguments, saying in [
        (["bad.wav", "-o", "old.srt"], "bad.wav"),
        ([talk, "-o", "old.srt", "-f", "text"], "asks for srt and -f for text"),
        ([talk, "bad.wav", "-o", "new.srt"], "there are 2 recordings"),
        (["bad.wav", "-o", "bad.wav"], "neither a folder nor"),
        (["sound.txt", "-o", "link.srt"], "would replace it"),
        (["sound.txt", "-o", "."], "would replace it"),
    ]:
        refused(*words, *arguments, saying=saying, cwd=tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    (tmp_path / "folder.srt").mkdir()
    command(*words, talk, "-o", tmp_path / "folder.srt")
    assert [path.name for path in (tmp_path / "folder.srt").iterdir()] == [f"{talk.stem}.txt"]


@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_ffmpeg_reads_our_subtitles_as_text(kind):
    segments = [everlite.Span("a <b> & --> c", 0.08, 0.4, "ann"), everlite.Span("d", 3661.5, 3663)]
    text = transcripts.subtitles(everlite.Transcript("", [], [], [], segments, 4000, None), kind)
    with av.open(io.BytesIO(text.encode())) as container:
        shown = [(float(p.pts * p.time_base), p.decode()[0].ass.decode()) for p in container.demux() if p.size]
    assert [start for start, _ in shown] == [0.08, 3661.5]
    assert shown[0][1].replace("\u2060", "").endswith("a <b> & --> c")


def test_mistakes(speech, bundle, talk):
    refused("transcribe", bundle, talk, saying="is a text model")
    refused("run", speech().bundle, "hi", saying="is a speech model")
    refused("transcribe", speech().bundle, talk, talk.with_name("b"), "--language", "xx", saying="it knows")


def test_the_microphone(monkeypatch):
    """With a stand-in for PortAudio, since no test machine has a microphone."""

    class InputStream(io.BytesIO):
        def __init__(self, callback, **_):
            callback(PCM[:4, None], 4, None, None)
            callback(PCM[4:9, None], 5, None, None)

    def no_device(**_):
        raise LookupError("device -1")

    fake = SimpleNamespace(InputStream=InputStream, PortAudioError=LookupError)
    fake.query_devices = lambda **_: {"default_samplerate": 48000.0}
    monkeypatch.setitem(sys.modules, "sounddevice", fake)
    with listening.microphone() as (rate, blocks):
        assert (rate, next(blocks).tolist()) == (48000, PCM[:9].tolist())
    fake.query_devices = no_device
    with pytest.raises(everlite.Error, match="no microphone"), listening.microphone():
        pass


def test_the_example_answers_each_segment(speech, make, talk):
    script = ROOT / "examples/speech_to_chat.py"
    done = subprocess.run([sys.executable, script, speech().checkpoint, make().checkpoint, talk], capture_output=True)
    assert done.returncode == 0 and done.stdout.startswith(b"> "), done.stderr


@pytest.fixture(scope="module")
def server(speech, bundle):
    with serving(speech().bundle, bundle, "-t", 1, "--api-key", "none") as running:
        running.speech = str(speech().bundle)
        yield running


def test_transcriptions(server, ears, talk, bundle):
    expected = ears.transcribe(talk, "de")

    def create(**options):
        return server.client.audio.transcriptions.create(
            **{"model": server.speech, "file": talk, "language": "de"} | options
        )

    assert create().text == create(response_format="text").strip() == expected.text
    assert create(response_format="vtt") == transcripts.subtitles(expected, "vtt")
    verbose = create(response_format="verbose_json", timestamp_granularities=["word"])
    assert [(word.word, word.start) for word in verbose.words] == [(word.text, word.start) for word in expected.words]
    assert [token for segment in verbose.segments for token in segment.tokens] == expected.tokens
    assert create(model="whisper-1", prompt="Some names", temperature=0.2).text == expected.text
    *deltas, done = create(stream=True)
    assert "".join(event.delta for event in deltas) == done.text == expected.text
    for options, saying in [
        ({"file": ("a.wav", b"RIFFnothing")}, "is not WAV"),
        ({"language": "xx"}, "it knows"),
        ({"include": ["logprobs"]}, "cannot honour"),
        ({"response_format": "xml"}, "response_format"),
        ({"model": str(bundle)}, "is a text model"),
    ]:
        with pytest.raises(openai.BadRequestError, match=saying):
            create(**options)
    with pytest.raises(openai.BadRequestError, match="translate"):
        server.client.audio.translations.create(model=server.speech, file=talk)
    for kind in ("multipart/form-data; boundary=x", "multipart/form-data", "application/json"):
        headers = {"content-type": kind, "authorization": "Bearer none"}
        assert server.ask("/v1/audio/transcriptions", "junk", headers)[0] == 400
    with pytest.raises(openai.BadRequestError, match="is a speech model"):
        server.client.completions.create(model=server.speech, prompt="a")


def test_realtime(server, ears):
    samples = soxr.resample(PCM, 16000, 24000)
    stream, data = ears.stream("de", rate=24000), samples.tobytes()
    stream.push(samples)
    with connect(server) as connection:
        settings = {"transcription": {"model": server.speech, "language": "de"}, "turn_detection": None}
        connection.session.update(session={"type": "transcription", "audio": {"input": settings}})
        assert until(connection, "updated")[-1].session.audio.input.transcription.language == "de"
        for bad in ({"type": "input_audio_buffer.commit"}, {"type": "input_audio_buffer.append", "audio": "?"}):
            connection.send(bad)
            assert connection.recv().type == "error"
        for _ in range(2):
            for at in range(0, len(data), 4801):  # which splits samples
                connection.input_audio_buffer.append(audio=base64.b64encode(data[at : at + 4801]).decode())
            early = until(connection, "delta")  # before the commit
            connection.input_audio_buffer.commit()
            *events, done = early + until(connection, "completed")
            text = "".join(event.delta for event in events if event.type.endswith("delta"))
            assert text == done.transcript == stream.finish().text


@pytest.fixture(scope="module")
def whisper(loudness, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    tiny_whisper.write_checkpoint(folder / "checkpoint")
    with detectors.using(loudness):
        bundle = everlite_export.export(folder / "checkpoint", folder / "bundle", "float32")
    with everlite.load(bundle, threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def detecting_server(detecting, whisper):
    with serving(detecting, whisper.path, "-t", 1) as running:
        yield running


def test_whispers_flags(whisper, tmp_path):
    soundfile.write(tmp_path / "talk.wav", TALK, 16000)
    options = {"prompt": "a b", "translate": True, "skip_silence": False}
    expected = whisper.transcribe(TALK, **options)
    for name in options:
        others = {key: value for key, value in options.items() if key != name}
        assert whisper.transcribe(TALK, **others).logprobs != expected.logprobs
    words = "--prompt=a b", "--translate", "--noskip-silence", "-f=json", "-t=1"
    report = json.loads(command("transcribe", whisper.path, tmp_path / "talk.wav", *words).stdout)
    assert report["logprobs"] == pytest.approx(expected.logprobs, abs=1e-5)


def test_whispers_routes(detecting_server, whisper, talk):
    audio = detecting_server.client.audio
    seen = set()
    for route, translate, prompt in [
        (audio.transcriptions, False, ""),
        (audio.transcriptions, False, "a b"),
        (audio.translations, True, "a b"),
    ]:
        expected = whisper.transcribe(talk, prompt=prompt, translate=translate)
        reply = route.create(model=str(whisper.path), file=talk, prompt=prompt, response_format="verbose_json")
        assert (reply.text, reply.language) == (expected.text, expected.language)
        total = sum(segment.avg_logprob * len(segment.tokens) for segment in reply.segments)
        assert total == pytest.approx(sum(expected.logprobs), abs=1e-4)
        seen.add(round(total, 3))
    assert len(seen) == 3


def test_whisper_takes_a_realtime_prompt(detecting_server, whisper):
    def text(prompt):
        stream = whisper.stream(prompt=prompt)
        return stream.push(PCM[:12000]) + stream.flush()  # too short for a partial pass

    prompt = next(prompt for prompt in ("a", "b c", "d e f", "g h i j k") if text(prompt) != text(None))
    with connect(detecting_server) as connection:
        transcription = {"model": str(whisper.path), "prompt": prompt}
        settings = {"format": {"rate": 16000}, "transcription": transcription, "turn_detection": None}
        connection.session.update(session={"type": "transcription", "audio": {"input": settings}})
        connection.input_audio_buffer.append(audio=base64.b64encode(PCM[:12000].tobytes()).decode())
        connection.input_audio_buffer.commit()
        assert until(connection, "completed")[-1].transcript == text(prompt)


def test_piped_audio_that_waits_is_joined(tmp_path, monkeypatch):
    (tmp_path / "raw").write_bytes(np.tile(TALK, 5).tobytes() + b"\0")
    with (tmp_path / "raw").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        blocks = list(listening.piped())
    assert len(blocks) == 2 and np.array_equal(np.concatenate(blocks), np.tile(TALK, 5))


def test_the_detector_ends_realtime_turns(detecting_server, detecting):
    def turns(connection, count):
        events = [event for _ in range(count) for event in until(connection, "completed")]
        kinds = [event.type.split(".")[-1] for event in events if not event.type.endswith("delta")]
        assert kinds == ["speech_started", "speech_stopped", "committed", "completed"] * count
        assert len({event.item_id for event in events}) == count
        texts = [event.transcript for event in events if event.type.endswith("completed")]
        assert "".join(event.delta for event in events if event.type.endswith("delta")) == "".join(texts) != ""
        starts = [event.audio_start_ms for event in events if event.type.endswith("started")]
        return list(
            zip(starts, [event.audio_end_ms for event in events if event.type.endswith("stopped")], strict=True)
        )

    def update(connection, **detection):
        settings = {"format": {"rate": 16000}, "turn_detection": {"type": "server_vad", **detection}}
        settings["transcription"] = {"model": str(detecting)}
        connection.session.update(session={"type": "transcription", "audio": {"input": settings}})

    with connect(detecting_server) as connection:
        update(connection)
        until(connection, "updated")
        for piece in np.array_split(TALK, 50):
            connection.input_audio_buffer.append(audio=base64.b64encode(piece.tobytes()).decode())
        np.testing.assert_allclose(turns(connection, 2), [(700, 3570), (4200, 7670)], atol=50)
        connection.input_audio_buffer.commit()
        assert until(connection, "completed")[-1].transcript == ""
        for name, value in {"threshold": 7, "prefix_padding_ms": -1, "silence_duration_ms": "long"}.items():
            connection.send(
                {"type": "session.update", "session": {"audio": {"input": {"turn_detection": {name: value}}}}}
            )
            assert name in connection.recv().error.message
        update(connection, silence_duration_ms=200, prefix_padding_ms=0)
        until(connection, "updated")
        connection.input_audio_buffer.append(audio=base64.b64encode(TALK.tobytes()).decode())
        np.testing.assert_allclose(
            turns(connection, 3), np.add([(1000, 3270), (4500, 5970), (6100, 7370)], 9100), atol=50
        )


def test_a_browsers_handshake_and_the_largest_append(server):
    address = server.url.replace("http", "ws") + "/v1/realtime?intent=transcription"
    with pytest.raises(websockets.InvalidStatus, match="403"):
        websockets.sync.client.connect(address, subprotocols=["realtime", "openai-insecure-api-key.wrong"])
    with websockets.sync.client.connect(address, subprotocols=["openai-insecure-api-key.none", "realtime"]) as socket:
        assert socket.subprotocol == "realtime"
        settings = {"turn_detection": None, "transcription": {"model": "gpt-4o-transcribe", "prompt": "Names"}}
        socket.send(json.dumps({"type": "session.update", "session": {"audio": {"input": settings}}}))
        audio = base64.b64encode(bytes(15 << 20)).decode()
        socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": audio}))
        socket.send(json.dumps({"type": "input_audio_buffer.commit"}))
        events = []
        while not events or not events[-1]["type"].endswith("completed"):
            events.append(json.loads(socket.recv(60)))
            assert events[-1]["type"] != "error"
    assert events[-1]["usage"]["seconds"] == 328
    for event in events[2:]:
        pydantic.TypeAdapter(openai.types.realtime.RealtimeServerEvent).validate_python(event)


def test_the_socket_answers_pings_while_audio_waits(server):
    address = server.url.replace("http", "ws") + "/v1/realtime"
    with websockets.sync.client.connect(address, additional_headers={"x-api-key": "none"}, max_queue=None) as socket:
        append = json.dumps({"type": "input_audio_buffer.append", "audio": base64.b64encode(bytes(1 << 21)).decode()})
        for _ in range(40):  # half an hour
            socket.send(append)
        socket.send(json.dumps({"type": "input_audio_buffer.clear"}))
        assert socket.ping().wait(60)
        with pytest.raises(TimeoutError):  # the pong has overtaken the last event
            while json.loads(socket.recv(0))["type"] != "input_audio_buffer.cleared":
                pass


def test_the_socket_is_guarded(server):
    for options in ({"key": "wrong"}, {"extra_headers": {"Origin": "http://elsewhere.test"}}):
        with pytest.raises(websockets.InvalidStatus, match="403"), connect(server, **options):
            pass
