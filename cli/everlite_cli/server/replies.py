"""The JSON of a reply, whole or in chunks, for each of the two endpoints."""

import itertools
import secrets
import time
from collections.abc import Sequence

import everlite
from everlite_cli.server.bodies import Json, StreamOptions
from everlite_cli.server.choices import Choice, Event


def merged(events: Sequence[Event]) -> Event:
    """A choice's events as one."""
    delta: Json = {}
    calls: list[Json] = []
    for key in ("content", "reasoning_content"):
        text = "".join(event.delta.get(key, "") for event in events)
        if text:
            delta[key] = text
    for part in (part for event in events for part in event.delta.get("tool_calls", [])):
        if "id" in part:
            calls.append({"id": part["id"], "type": "function", "function": dict(part["function"])})
        else:
            calls[-1]["function"]["arguments"] += part["function"]["arguments"]
    if calls:
        delta["tool_calls"] = calls
    logprobs = [entry for event in events for entry in event.logprobs]
    return Event(delta, logprobs, events[-1].finish_reason)


class Reply:
    """For /v1/completions."""

    ID = "cmpl"
    WHOLE = "text_completion"
    CHUNK = "text_completion"

    def __init__(self, name: str, choices: Sequence[Choice], logprobs: bool, options: StreamOptions | None) -> None:
        self.choices = choices
        self._logprobs = logprobs
        self._options = options or StreamOptions()
        self._head = {"id": f"{self.ID}-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}
        self._model = choices[0].model
        self._offsets = [0] * len(choices)  # characters that each choice's logprobs have covered
        self._begun: set[int] = set()  # the choices that have sent a chunk

    def _piece(self, token: int) -> str:
        return self._model.tokenizer.decode([token], skip_special_tokens=False)

    def _scores(self, index: int, entries: Sequence[everlite.Logprobs]) -> Json:
        tokens = [self._piece(entry.token) for entry in entries]
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token)
        # Reversed, so that of tokens which print alike the likeliest stays.
        top = [{self._piece(t): value for t, value in reversed(entry.top.items())} for entry in entries]
        return {
            "tokens": tokens,
            "token_logprobs": [e.logprob for e in entries],
            "top_logprobs": top,
            "text_offset": offsets,
        }

    def _content(self, index: int, delta: Json, whole: bool) -> Json:
        return {"text": delta.get("content", "")}

    def _choice(self, index: int, event: Event, whole: bool) -> Json:
        scores = self._scores(index, event.logprobs) if self._logprobs else None
        return {
            "index": index,
            **self._content(index, event.delta, whole),
            "logprobs": scores,
            "finish_reason": event.finish_reason,
        }

    def usage(self) -> Json:
        """Choices that share a prompt count it once."""
        firsts = [next(group) for _, group in itertools.groupby(self.choices, lambda choice: choice.prompt)]
        prompt = sum(choice.prompt_tokens for choice in firsts)
        completion = sum(choice.completion_tokens for choice in self.choices)
        details = {"cached_tokens": sum(choice.cached_tokens for choice in firsts)}
        totals = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return totals | {"prompt_tokens_details": details}

    def whole(self, events: Sequence[Sequence[Event]]) -> Json:
        choices = [self._choice(index, merged(own), whole=True) for index, own in enumerate(events)]
        return self._head | {"object": self.WHOLE, "choices": choices, "usage": self.usage()}

    def chunk(self, index: int, event: Event) -> Json | None:
        """None if there is nothing to say."""
        result = self._head | {"object": self.CHUNK}
        chunk = event.chunk
        if self._options.include_cache and chunk:
            result["cache"] = {"held": chunk.held, "context": self._model.context, "evictions": chunk.evictions}
        elif not (any(event.delta.values()) or event.logprobs or event.finish_reason):
            return None
        return result | {"choices": [self._choice(index, event, whole=False)]}

    def last_chunk(self) -> Json | None:
        if not self._options.include_usage:
            return None
        return self._head | {"object": self.CHUNK, "choices": [], "usage": self.usage()}


class ChatReply(Reply):
    ID = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def _entry(self, token: int, logprob: float) -> Json:
        piece = self._piece(token)
        entry: Json = {"token": piece, "logprob": logprob, "bytes": list(piece.encode())}
        if "\ufffd" in piece:  # part of a character has no text of its own, and so its bytes are not known
            entry["bytes"] = None
        return entry

    def _scores(self, index: int, entries: Sequence[everlite.Logprobs]) -> Json:
        content = []
        for entry in entries:
            alternatives = [self._entry(token, logprob) for token, logprob in entry.top.items()]
            content.append(self._entry(entry.token, entry.logprob) | {"top_logprobs": alternatives})
        return {"content": content}

    def _content(self, index: int, delta: Json, whole: bool) -> Json:
        if whole:
            no_content = None if "tool_calls" in delta else ""
            return {"message": {"role": "assistant", "content": no_content, **delta}}
        if index in self._begun:
            return {"delta": delta}
        self._begun.add(index)
        return {"delta": {"role": "assistant", **delta}}
