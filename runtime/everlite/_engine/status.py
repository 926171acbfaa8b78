"""What any kind of model reports about itself."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Status:
    """What a model is doing now, and has done since it was loaded."""

    running: int
    waiting: int
    cache_bytes: int
    steps: int
    rows: int
    set_aside: int  # times that an idle session's cache went to disk
