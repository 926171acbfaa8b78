"""/v1/audio/transcriptions and /v1/audio/translations."""

import asyncio
import bisect
import json
import math
import statistics
import time
import zlib
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, contextmanager

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

import everlite
from everlite_cli import transcripts
from everlite_cli.server.bodies import Json
from everlite_cli.server.catalog import Catalog
from everlite_cli.server.errors import ApiError
from everlite_cli.server.visits import Visit

MAX_UPLOAD_BYTES = 100 << 20
MAX_SECONDS = 4 * 3600
_FORMATS = ("json", "text", "srt", "vtt", "verbose_json")


class Places:
    """Counts the transcriptions in progress, since each holds its caches and at times a thread."""

    def __init__(self, most: int) -> None:
        self._free = most

    @contextmanager
    def one(self) -> Iterator[None]:
        if not self._free:
            raise ApiError(429, "too many transcriptions are in progress; try again later", code="queue_full")
        self._free -= 1
        try:
            yield
        finally:
            self._free += 1


def usage(seconds: float) -> Json:
    return {"type": "duration", "seconds": math.ceil(round(seconds, 6))}


def _segments(transcript: everlite.Transcript) -> Iterator[Json]:
    """Clients require Whisper's fields. Those that a transcript lacks are zero, as a transducer's probabilities are."""
    later_starts = [bisect.bisect_left(transcript.times, segment.start) for segment in transcript.segments[1:]]
    cuts = [0, *later_starts, len(transcript.tokens)]
    for index, segment in enumerate(transcript.segments):
        text = segment.text.encode()
        own = slice(cuts[index], cuts[index + 1])
        yield {
            "id": index,
            "start": segment.start,
            "end": segment.end,
            "text": segment.text,
            "tokens": transcript.tokens[own],
            "compression_ratio": len(text) / len(zlib.compress(text)),
            "seek": 0,
            "temperature": 0.0,
            "avg_logprob": statistics.fmean(transcript.logprobs[own] or [0]),
            "no_speech_prob": 0.0,
        }


def _verbose(transcript: everlite.Transcript, task: str, words: bool) -> Json:
    result: Json = {"task": task, "language": transcript.language or "", "duration": transcript.seconds}
    result["segments"] = list(_segments(transcript))
    if words:
        result["words"] = [{"word": word.text, "start": word.start, "end": word.end} for word in transcript.words]
    return result


def _field(form: FormData, name: str, choices: tuple[str, ...] = ()) -> str | None:
    value = form.get(name) or None
    if isinstance(value, UploadFile) or (choices and value and value not in choices):
        raise ApiError(400, f"{name} must be {' or '.join(choices) or 'text'}", name)
    return value


def _limited(receive: Receive) -> Receive:
    total = 0

    async def limited() -> Message:
        nonlocal total
        message = await receive()
        total += len(message.get("body", b""))
        if total > MAX_UPLOAD_BYTES:
            raise ApiError(413, f"the upload is over the limit of {MAX_UPLOAD_BYTES >> 20} MB")
        return message

    return limited


class Transcribing(Response):
    """Owns the upload and a place until the reply has gone, or the client has."""

    def __init__(self, catalog: Catalog, places: Places, task: str) -> None:
        """`task` is transcribe or translate."""
        self._task = task
        self._catalog = catalog
        self._places = places

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as stack:
            stack.enter_context(self._places.one())
            response = await self._respond(Request(scope, _limited(receive)), stack)
            await response(scope, asyncio.Future, send)  # it hears nothing: the transcription watches the client

    async def _respond(self, request: Request, stack: AsyncExitStack) -> Response:
        try:
            form = await stack.enter_async_context(request.form(max_files=1, max_fields=32))
        except ValueError:  # python-multipart's
            raise ApiError(400, "the body is not a well-formed multipart form") from None
        upload = form.get("file")
        if not isinstance(upload, UploadFile):
            raise ApiError(400, "the form must have the audio as its `file`", "file")
        for name in ("include[]", "known_speaker_names[]"):
            if form.get(name):
                raise ApiError.unsupported(name)
        kind = _field(form, "response_format", _FORMATS) or "json"
        _, model = await self._catalog.take(request, _field(form, "model"), everlite.SpeechModel)
        prompt = None
        if model.takes_prompt:  # clients send one whatever the model
            prompt = _field(form, "prompt")
        stream = model.stream(_field(form, "language"), live=False, prompt=prompt, translate=self._task == "translate")
        audio = stack.enter_context(await run_in_threadpool(everlite.open_audio, upload.file))
        blocks = iter(audio)
        visit = Visit.of(request.scope)
        start = time.perf_counter()

        @stack.callback
        def count() -> None:
            visit.counts["audio_seconds"] = float(stream.seconds)
            visit.counts["speed"] = stream.seconds / (time.perf_counter() - start)

        def advance() -> str | None:
            if max(stream.seconds, audio.seconds or 0) > MAX_SECONDS:
                raise everlite.Error(f"the audio is over the limit of {MAX_SECONDS // 3600} hours")
            block = next(blocks, None)
            if block is None:
                return None
            return stream.push(block)

        async def texts() -> AsyncIterator[str]:
            while (text := await run_in_threadpool(advance)) is not None:
                if await request.is_disconnected():
                    raise ClientDisconnect
                yield text
            yield await run_in_threadpool(stream.flush)

        if (_field(form, "stream") or "").lower() == "true":
            return StreamingResponse(_events(texts(), stream, visit), media_type="text/event-stream")
        async for _ in texts():
            pass
        transcript = stream.transcript
        if kind in ("text", "srt", "vtt"):
            return PlainTextResponse(transcripts.formatted("", transcript, kind))
        reply = {"text": transcript.text, "usage": usage(transcript.seconds)}
        if kind == "verbose_json":
            reply |= _verbose(transcript, self._task, words="word" in form.getlist("timestamp_granularities[]"))
        return JSONResponse(reply)


async def _events(texts: AsyncIterator[str], stream: everlite.SpeechStream, visit: Visit) -> AsyncIterator[str]:
    try:
        async for text in texts:
            if text:
                yield f"data: {json.dumps({'type': 'transcript.text.delta', 'delta': text})}\n\n"
            else:
                yield ": wait\n\n"
        last = {"type": "transcript.text.done", "text": stream.transcript.text}
    except ClientDisconnect:
        return
    except (everlite.Error, ApiError) as error:
        failure = ApiError.of(error)
        visit.status = failure.status
        last = failure.body()
    yield f"data: {json.dumps(last)}\n\ndata: [DONE]\n\n"
