"""Runs a chat in a pseudo-terminal."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios
import time
from contextlib import contextmanager

from support.commands import COMMAND

PASTE_START = "\x1b[200~"
PASTE_END = "\x1b[201~"
_WHERE_IS_THE_CURSOR = b"\x1b[6n"
_READY = re.compile(rb"\x1b\[\?2004h.*>>>", re.DOTALL)  # each prompt turns bracketed paste on
_SENT = b"\x1b[?2004l"


class Terminal:
    def __init__(self, process, descriptor, dumb):
        self.process = process
        self.seen = b""  # since the last keys
        self._descriptor = descriptor
        self._dumb = dumb

    def read(self, until):
        while not until(self.seen):
            assert select.select([self._descriptor], [], [], 60)[0], self.seen
            data = os.read(self._descriptor, 1 << 16)
            os.write(self._descriptor, b"\x1b[1;1R" * data.count(_WHERE_IS_THE_CURSOR))
            self.seen += data
            assert b"Traceback" not in self.seen

    def press(self, keys):
        self.seen = b""
        data = keys.encode()
        while data:
            data = data[os.write(self._descriptor, data) :]

    def until_prompt(self):
        """What is printed before it."""
        if self._dumb:
            self.read(lambda seen: seen.endswith(b">>> "))
            while termios.tcgetattr(self._descriptor)[3] & termios.ICANON:  # there the prompt comes before raw mode
                assert self.process.poll() is None
                time.sleep(0.005)
        else:
            self.read(_READY.search)
        return self.seen.rpartition(_SENT)[2].partition(b"\x1b[?2004h")[0].decode().replace("\r\n", "\n")

    def say(self, text):
        """Types it and Enter, and returns the response."""
        self.press(text + "\r")
        return self.until_prompt()

    def leave(self, keys="\x04"):
        self.press(keys)
        assert self.process.wait(60) == 0


@contextmanager
def chat(*arguments, env=None, **options):
    """A terminal at the first prompt. `opening` is what came before it."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    env = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | (env or {})
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs} | options
    process = subprocess.Popen([*COMMAND, "run", "-t", "1", *map(str, arguments)], env=env, **streams)
    try:
        terminal = Terminal(process, ours, dumb=env["TERM"] == "dumb")
        terminal.opening = terminal.until_prompt()
        yield terminal
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
