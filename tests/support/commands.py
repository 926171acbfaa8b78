"""Runs the real `everlite` command in a process of its own."""

import subprocess
import sys

COMMAND = [sys.executable, "-m", "everlite_cli"]


def everlite(*arguments, stdin=b"", status=0, **options):
    done = subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, timeout=600, **options)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == status, done.stderr
    return done


def refused(*arguments, saying, **options):
    done = everlite(*arguments, status=2, **options)
    assert done.stdout == ""
    assert len(done.stderr.splitlines()) == 1, done.stderr
    assert saying and saying in done.stderr
