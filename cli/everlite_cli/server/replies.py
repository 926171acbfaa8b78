"""The JSON of a reply, whole or in chunks, for each of the two endpoints."""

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
        if text := "".join(event.delta.get(key, "") for event in events):
            delta[key] = text
    for part in (part for event in events for part in event.delta.get("tool_calls", [])):
        if "id" in part:
            calls.append({"id": part["id"], "type": "function", "function": dict(part["function"])})
        else:
            calls[-1]["function"]["arguments"] += part["function"]["arguments"]
    logprobs = [entry for event in events for entry in event.logprobs]
    return Event(delta | ({"tool_calls": calls} if calls else {}), logprobs, events[-1].finish_reason)


class Reply:
    """For /v1/completions."""

    ID, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, name: str, choices: Sequence[Choice], logprobs: bool, options: StreamOptions | None) -> None:
        self.choices, self._logprobs, self._options = choices, logprobs, options or StreamOptions()
        self._head = {"id": f"{self.ID}-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}
        self._model = choices[0].model
        self._offsets = [0] * len(choices)

    def _piece(self, token: int) -> str:
        return self._model.tokenizer.decode([token], skip_special_tokens=False)

    def _scores(self, index: int, entries: Sequence[everlite.Logprobs]) -> Json:
        tokens, offsets = [self._piece(entry.token) for entry in entries], []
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
        first = [c for i, c in enumerate(self.choices) if not i or c.prompt != self.choices[i - 1].prompt]
        prompt, completion = sum(c.prompt_tokens for c in first), sum(c.completion_tokens for c in self.choices)
        details = {"cached_tokens": sum(c.cached_tokens for c in first)}
        totals = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return totals | {"prompt_tokens_details": details}

    def whole(self, events: Sequence[Sequence[Event]]) -> Json:
        choices = [self._choice(index, merged(own), whole=True) for index, own in enumerate(events)]
        return self._head | {"object": self.WHOLE, "choices": choices, "usage": self.usage()}

    def chunk(self, index: int, event: Event) -> Json | None:
        """None if there is nothing to say."""
        result = self._head | {"object": self.CHUNK}
        if self._options.include_cache and (chunk := event.chunk):
            result["cache"] = {"held": chunk.held, "context": self._model.context, "evictions": chunk.evictions}
        elif not (any(event.delta.values()) or event.logprobs or event.finish_reason):
            return None
        return result | {"choices": [self._choice(index, event, whole=False)]}

    def last_chunk(self) -> Json | None:
        wanted = self._options.include_usage
        return self._head | {"object": self.CHUNK, "choices": [], "usage": self.usage()} if wanted else None


class ChatReply(Reply):
    ID, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _entry(self, token: int, logprob: float) -> Json:
        piece = self._piece(token)  # part of a character has no text of its own, and so its bytes are not known
        return {"token": piece, "logprob": logprob, "bytes": None if "\ufffd" in piece else list(piece.encode())}

    def _scores(self, index: int, entries: Sequence[everlite.Logprobs]) -> Json:
        return {
            "content": [
                self._entry(entry.token, entry.logprob)
                | {"top_logprobs": [self._entry(*top) for top in entry.top.items()]}
                for entry in entries
            ]
        }

    def _content(self, index: int, delta: Json, whole: bool) -> Json:
        if whole:
            return {"message": {"role": "assistant", "content": None if "tool_calls" in delta else "", **delta}}
        first, self._offsets[index] = not self._offsets[index], 1
        return {"delta": {"role": "assistant", **delta} if first else delta}
