"""Runs the real `everlite` command in a process of its own."""

import subprocess
import sys

COMMAND = [sys.executable, "-m", "everlite_cli"]


def everlite(*arguments, stdin=b"", status=0):
    done = subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, timeout=600)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == status, done.stderr
    return done


def refused(*arguments, saying, stdin=b""):
    done = everlite(*arguments, stdin=stdin, status=2)
    assert done.stdout == ""
    assert len(done.stderr.splitlines()) == 1, done.stderr
    assert saying in done.stderr
