"""Finished responses, for `previous_response_id`."""

from collections import OrderedDict

import msgspec

from everlite_cli.server.bodies import Json
from everlite_cli.server.errors import ApiError

_ENTRY_BYTES = 256  # besides its JSON


class Store:
    """Holds at most `budget` bytes, and forgets first what was used longest ago."""

    def __init__(self, budget: int) -> None:
        self.bytes = 0
        self._budget = budget
        self._entries: OrderedDict[str, bytes] = OrderedDict()

    def put(self, key: str, value: Json) -> None:
        data = msgspec.json.encode(value)
        if _ENTRY_BYTES + len(data) > self._budget:
            return
        self._entries[key] = data
        self.bytes += _ENTRY_BYTES + len(data)
        while self.bytes > self._budget:
            self.delete(next(iter(self._entries)))

    def get(self, key: str) -> Json:
        if key not in self._entries:
            message = f"there is no response {key!r:.80}: it was not stored, or memory ran short; send the whole input"
            raise ApiError(404, message, "previous_response_id", "previous_response_not_found")
        self._entries.move_to_end(key)
        value: Json = msgspec.json.decode(self._entries[key])
        return value

    def delete(self, key: str) -> None:
        self.bytes -= _ENTRY_BYTES + len(self._entries.pop(key))
