"""Tells a client what eviction has taken, by the indices of its own request."""

from collections.abc import Sequence

import everlite
from everlite_cli.server.bodies import Json

# For each of a request's messages, the indices of those that it became in the chat that the model read.
Origins = Sequence[Sequence[int]]


def told(forgotten: everlite.Forgotten, origins: Origins) -> Json:
    """A reply's `forgotten`."""
    gone = set(forgotten.messages)
    touched = gone.union(forgotten.cut)
    messages = []
    cut = []
    for index, own in enumerate(origins):
        if own and gone.issuperset(own):
            messages.append(index)
        elif touched.intersection(own):
            cut.append(index)
    return {"tokens": forgotten.tokens, "messages": messages, "cut": cut}
