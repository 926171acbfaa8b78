"""OpenAI's realtime transcription, over a WebSocket."""

import asyncio
import base64
import json
import uuid
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray
from starlette.concurrency import run_in_threadpool
from starlette.websockets import WebSocket

import everlite
from everlite_cli.server.bodies import Json
from everlite_cli.server.errors import ApiError
from everlite_cli.server.guard import KEY_PROTOCOL
from everlite_cli.server.spool import Spool
from everlite_cli.server.transcriptions import Places, usage

MAX_MESSAGE_BYTES = 21 << 20  # 15 MiB of audio, in base64
_TRANSCRIPTION = "conversation.item.input_audio_transcription"
_SHORTEST_PAUSE = 1.0  # seconds; a pause is a time with no new word, and words come late and in chunks


def _object(value: object, name: str) -> Json:
    if value is not None and not isinstance(value, dict):
        raise ApiError(400, f"{name} must be an object", name)
    return value or {}


def _turn_detection(given: object) -> Json | None:
    if given is None:
        return None
    pause = _object(given, "turn_detection").get("silence_duration_ms", 1000)
    if type(pause) is not int or pause not in range(1 << 31):
        raise ApiError(400, "silence_duration_ms must be a whole number", "silence_duration_ms")
    return {"type": "server_vad", "silence_duration_ms": pause}


class Realtime:
    def __init__(self, socket: WebSocket, find: Callable[[str | None], everlite.SpeechModel]) -> None:
        self._socket = socket
        self._find = find
        self._id = f"sess_{uuid.uuid4().hex}"
        self._input: Json = {
            "format": {"type": "audio/pcm", "rate": 24000},
            "transcription": {"model": socket.query_params.get("model"), "language": None},
            "turn_detection": {"type": "server_vad", "silence_duration_ms": 1000},
        }
        self._previous: str | None = None
        self._before = 0.0  # seconds of audio before this item
        self._stream: everlite.SpeechStream | None = None
        self._clear()

    def _clear(self) -> None:
        if self._stream:
            self._before += self._stream.seconds
        self._stream = None
        self._item = f"item_{uuid.uuid4().hex}"
        self._odd_byte = b""  # half of a sample
        self._last_word: float | None = None

    async def _send(self, kind: str, **fields: Any) -> None:
        await self._socket.send_text(json.dumps({"type": kind, "event_id": f"event_{uuid.uuid4().hex}", **fields}))

    def _session(self) -> Json:
        about = {"type": "transcription", "id": self._id, "object": "realtime.transcription_session"}
        return {**about, "audio": {"input": self._input}}

    def _open(self, settings: Json) -> everlite.SpeechStream:
        wanted = settings["transcription"]
        if not isinstance(wanted["model"], str | None):
            raise ApiError(400, "model must be a name", "model")
        return self._find(wanted["model"]).stream(wanted["language"] or None, rate=settings["format"]["rate"])

    async def _update(self, event: Json) -> None:
        """It takes effect with the next item."""
        session = _object(event.get("session"), "session")
        if session.get("type", "transcription") != "transcription":
            raise ApiError(400, "this server has only sessions of type transcription", "session.type")
        audio = _object(session.get("audio"), "audio")
        given = _object(audio.get("input"), "input")
        settings = dict(self._input)
        for name in ("format", "transcription"):
            new = _object(given.get(name), name)
            settings[name] = {key: new.get(key, value) for key, value in settings[name].items()}
        if settings["format"]["type"] != "audio/pcm":
            raise ApiError(400, "this server takes audio/pcm only", code="unsupported_parameter")
        if "turn_detection" in given:
            settings["turn_detection"] = _turn_detection(given["turn_detection"])
        self._open(settings)  # refuses an unknown model, language or rate
        self._input = settings
        await self._send("session.updated", session=self._session())

    async def _delta(self, text: str, seconds: float) -> None:
        if not text:
            return
        if self._last_word is None and self._input["turn_detection"]:
            start = round(1000 * (self._before + seconds))
            await self._send("input_audio_buffer.speech_started", item_id=self._item, audio_start_ms=start)
        self._last_word = seconds
        await self._send(f"{_TRANSCRIPTION}.delta", item_id=self._item, content_index=0, delta=text)

    async def _append(self, event: Json) -> None:
        try:
            data = self._odd_byte + base64.b64decode(event["audio"], validate=True)
        except (KeyError, TypeError, ValueError):
            raise ApiError(400, "audio must be 16-bit samples in base64", "audio") from None
        samples = np.frombuffer(data, "<i2", len(data) // 2)
        at = 0
        while at < len(samples) or not at:  # a second at a time, so that a long append has deltas and turns too
            rate = self._input["format"]["rate"]
            await self._push(samples[at : at + rate])
            at += rate
        self._odd_byte = data[len(data) // 2 * 2 :]

    async def _push(self, samples: NDArray[np.int16]) -> None:
        stream = self._stream or self._open(self._input)
        self._stream = stream
        text = await run_in_threadpool(stream.push, samples)
        await self._delta(text, stream.seconds)
        detection = self._input["turn_detection"]
        if detection and self._last_word is not None:
            pause = max(detection["silence_duration_ms"] / 1000, _SHORTEST_PAUSE) + stream.chunk_seconds
            if stream.seconds - self._last_word >= pause:
                end = round(1000 * (self._before + stream.seconds))
                await self._send("input_audio_buffer.speech_stopped", item_id=self._item, audio_end_ms=end)
                await self._commit({})

    async def _commit(self, _: Json) -> None:
        stream = self._stream
        if not stream:
            raise ApiError(400, "there is no audio to commit", code="input_audio_buffer_commit_empty")
        await self._send("input_audio_buffer.committed", item_id=self._item, previous_item_id=self._previous)
        await self._delta(await run_in_threadpool(stream.flush), stream.seconds)
        transcript = stream.transcript
        self._previous = self._item
        done = {"content_index": 0, "transcript": transcript.text, "usage": usage(transcript)}
        await self._send(f"{_TRANSCRIPTION}.completed", item_id=self._item, **done)
        self._clear()

    async def _discard(self, _: Json) -> None:
        self._clear()
        await self._send("input_audio_buffer.cleared")

    async def _handle(self, text: bytes) -> None:
        handlers: dict[str, Any] = {
            "session.update": self._update,
            "input_audio_buffer.append": self._append,
            "input_audio_buffer.commit": self._commit,
            "input_audio_buffer.clear": self._discard,
        }
        event: Json = {}
        try:
            try:
                event = _object(json.loads(text), "an event")
            except (ValueError, RecursionError):
                raise ApiError(400, "an event must be JSON text") from None
            kind = str(event.get("type"))
            if kind not in handlers:
                raise ApiError(400, f"there is no event {kind!r:.60} here; there are {', '.join(handlers)}", "type")
            await handlers[kind](event)
        except (ApiError, everlite.Error) as error:
            cause = event.get("event_id")
            await self._send("error", error=ApiError.of(error).body()["error"] | {"event_id": cause and str(cause)})

    async def _read(self, spool: Spool) -> None:
        while (message := await self._socket.receive())["type"] != "websocket.disconnect":
            await spool.put((message.get("text") or "").encode())

    async def _work(self, spool: Spool) -> None:
        while True:
            await self._handle(await spool.get())

    async def _converse(self) -> None:
        """Until the client leaves."""
        with closing(Spool()) as spool:
            tasks = [asyncio.create_task(self._read(spool)), asyncio.create_task(self._work(spool))]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                await asyncio.gather(*done)  # raises what they failed with
            except OSError as error:
                raise ApiError(503, f"the audio that waits could not be kept: {error}") from None
            finally:
                for task in tasks:
                    task.cancel()

    async def serve(self, places: Places) -> None:
        offered = [name for name in self._socket.scope["subprotocols"] if not name.startswith(KEY_PROTOCOL)]
        await self._socket.accept("realtime" if "realtime" in offered else next(iter(offered), None))
        try:
            with places.one():
                await self._send("session.created", session=self._session())
                await self._converse()
        except ApiError as error:
            await self._send("error", **error.body())
            await self._socket.close(1013)
