"""OpenAI's realtime transcription, over a WebSocket."""

import asyncio
import base64
import json
import uuid
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray
from starlette.concurrency import run_in_threadpool
from starlette.websockets import WebSocket

import everlite
from everlite_cli.server.bodies import Json
from everlite_cli.server.catalog import Catalog
from everlite_cli.server.errors import ApiError
from everlite_cli.server.guard import KEY_PROTOCOL
from everlite_cli.server.spool import Spool
from everlite_cli.server.transcriptions import Places, usage
from everlite_cli.server.visits import Visit

MAX_MESSAGE_BYTES = 21 << 20  # 15 MiB of audio, in base64
_TRANSCRIPTION = "conversation.item.input_audio_transcription"
_APPEND = "input_audio_buffer.append"
_SERVER_VAD: Json = {"type": "server_vad", "threshold": 0.5, "prefix_padding_ms": 300, "silence_duration_ms": 500}
_MOST_MILLISECONDS = {"prefix_padding_ms": 10_000, "silence_duration_ms": (1 << 31) - 1}
_LONGEST_TURN_SECONDS = 600
_MOST_PUSH_SECONDS = 30  # so that a long append has deltas and turns as it goes


def _object(value: object, name: str) -> Json:
    if value is not None and not isinstance(value, dict):
        raise ApiError(400, f"{name} must be an object", name)
    return value or {}


def _turn_detection(given: object) -> Json | None:
    if given is None:
        return None
    wanted = _object(given, "turn_detection")
    detection = dict(_SERVER_VAD)
    for name in ("threshold", *_MOST_MILLISECONDS):
        if wanted.get(name) is not None:
            detection[name] = wanted[name]
    for name, most in _MOST_MILLISECONDS.items():
        if type(detection[name]) is not int or detection[name] not in range(most + 1):
            raise ApiError(400, f"{name} must be a whole number from 0 to {most}", name)
    return detection


def _milliseconds(seconds: float) -> int:
    return round(1000 * seconds)


class Realtime:
    def __init__(self, socket: WebSocket, catalog: Catalog) -> None:
        self._socket = socket
        self._catalog = catalog
        self._id = f"sess_{uuid.uuid4().hex}"
        self._input: Json = {
            "format": {"type": "audio/pcm", "rate": 24000},
            "transcription": {"model": socket.query_params.get("model"), "language": None, "prompt": None},
            "turn_detection": _SERVER_VAD,
        }
        self._waiting = bytearray()  # audio that is appended and not yet pushed; it may end in half a sample
        self._listener: everlite.Listener | None = None
        self._listening = self._input  # the settings that the listener has
        self._before = 0.0  # seconds of audio before the listener's first
        self._committed = 0.0  # seconds of the listener's audio that earlier items cover
        self._item: str | None = None  # of the utterance that is going on
        self._previous: str | None = None
        self._refusals = 0

    async def _send(self, kind: str, **fields: Any) -> None:
        await self._socket.send_text(json.dumps({"type": kind, "event_id": f"event_{uuid.uuid4().hex}", **fields}))

    def _session(self) -> Json:
        about = {"type": "transcription", "id": self._id, "object": "realtime.transcription_session"}
        return {**about, "audio": {"input": self._input}}

    async def _open(self, settings: Json) -> everlite.Listener:
        wanted = settings["transcription"]
        for name in ("model", "prompt"):
            if not isinstance(wanted[name], str | None):
                raise ApiError(400, f"{name} must be text", name)
        _, model = await self._catalog.take(self._socket, wanted["model"], everlite.SpeechModel)
        options: Json = {"rate": settings["format"]["rate"], "pause": None, "longest": _LONGEST_TURN_SECONDS}
        if model.takes_prompt:
            options["prompt"] = wanted["prompt"]
        detection = settings["turn_detection"]
        if detection:
            options["pause"] = detection["silence_duration_ms"] / 1000
            options["padding"] = detection["prefix_padding_ms"] / 1000
            options["threshold"] = detection["threshold"]
        return everlite.Listener(model, wanted["language"] or None, **options)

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
        await self._open(settings)  # refuses an unknown model, language, rate or threshold
        self._input = settings
        await self._send("session.updated", session=self._session())

    async def _append(self, event: Json) -> None:
        """Audio waits for any that has come behind it, since each push may cost the model a pass."""
        try:
            self._waiting += base64.b64decode(event["audio"], validate=True)
        except (KeyError, TypeError, ValueError):
            raise ApiError(400, "audio must be 16-bit samples in base64", "audio") from None

    @property
    def _most_push_bytes(self) -> int:
        return int(2 * _MOST_PUSH_SECONDS * self._input["format"]["rate"])

    async def _push_waiting(self) -> None:
        try:
            while len(self._waiting) >= 2:
                size = min(len(self._waiting) // 2 * 2, self._most_push_bytes)
                samples = np.frombuffer(self._waiting[:size], "<i2")
                del self._waiting[:size]
                await self._push(samples)
        except (ApiError, everlite.Error) as error:
            self._waiting.clear()
            await self._refuse(error)

    async def _push(self, samples: NDArray[np.int16]) -> None:
        if self._listener and self._listening != self._input and not self._item:
            await self._report(await run_in_threadpool(self._listener.flush), by_pause=False)
            self._drop_listener()
        if not self._listener:
            self._listener = await self._open(self._input)
            self._listening = self._input
        await self._report(await run_in_threadpool(self._listener.push, samples), by_pause=True)

    def _drop_listener(self) -> None:
        if self._listener:
            self._before += self._listener.seconds
        self._listener = None
        self._committed = 0.0
        self._item = None

    async def _report(self, utterances: list[everlite.Utterance], by_pause: bool) -> None:
        for utterance in utterances:
            if not self._item:
                self._item = f"item_{uuid.uuid4().hex}"
                if self._listening["turn_detection"]:
                    start = _milliseconds(self._before + utterance.start)
                    await self._send("input_audio_buffer.speech_started", item_id=self._item, audio_start_ms=start)
            if utterance.transcript:
                if by_pause:
                    end = _milliseconds(self._before + utterance.end)
                    await self._send("input_audio_buffer.speech_stopped", item_id=self._item, audio_end_ms=end)
                await self._complete(utterance)
            else:
                await self._delta(utterance.new_text)

    async def _delta(self, text: str) -> None:
        if text:
            await self._send(f"{_TRANSCRIPTION}.delta", item_id=self._item, content_index=0, delta=text)

    async def _complete(self, utterance: everlite.Utterance) -> None:
        await self._send("input_audio_buffer.committed", item_id=self._item, previous_item_id=self._previous)
        await self._delta(utterance.new_text)
        done = {"content_index": 0, "transcript": utterance.text, "usage": usage(utterance.end - utterance.start)}
        await self._send(f"{_TRANSCRIPTION}.completed", item_id=self._item, **done)
        self._previous = self._item
        self._item = None
        self._committed = utterance.end

    async def _commit(self, _: Json) -> None:
        self._waiting.clear()
        listener = self._listener
        if listener:
            utterances = await run_in_threadpool(listener.flush)
            await self._report(utterances, by_pause=False)
            if utterances:
                return
        if not listener or listener.seconds == self._committed:
            raise ApiError(400, "there is no audio to commit", code="input_audio_buffer_commit_empty")
        self._item = f"item_{uuid.uuid4().hex}"
        await self._complete(everlite.Utterance(self._committed, listener.seconds, "", "", None))

    async def _discard(self, _: Json) -> None:
        self._waiting.clear()
        self._drop_listener()
        await self._send("input_audio_buffer.cleared")

    async def _handle(self, text: bytes) -> None:
        handlers: dict[str, Any] = {
            "session.update": self._update,
            _APPEND: self._append,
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
            if kind != _APPEND:
                await self._push_waiting()
            await handlers[kind](event)
        except (ApiError, everlite.Error) as error:
            await self._refuse(error, event.get("event_id"))

    async def _refuse(self, error: ApiError | everlite.Error, cause: object = None) -> None:
        self._refusals += 1
        await self._send("error", error=ApiError.of(error).body()["error"] | {"event_id": cause and str(cause)})

    async def _read(self, spool: Spool) -> None:
        while (message := await self._socket.receive())["type"] != "websocket.disconnect":
            await spool.put((message.get("text") or "").encode())

    async def _work(self, spool: Spool) -> None:
        while True:
            await self._handle(await spool.get())
            if spool.empty or len(self._waiting) >= self._most_push_bytes:
                await self._push_waiting()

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
        visit = Visit.of(self._socket.scope)
        try:
            with places.one():
                await self._send("session.created", session=self._session())
                await self._converse()
        except ApiError as error:
            visit.status = error.status
            await self._send("error", **error.body())
            await self._socket.close(1013)
        finally:
            self._drop_listener()
            visit.counts = {"audio_seconds": self._before, "errors": self._refusals}
