"""The interactive chat."""

import sys
from collections.abc import Callable
from contextlib import suppress

import everlite

_HELP = 'Ctrl-C stops an answer; Ctrl-D or /exit leaves; /clear starts again; """ opens and closes several lines.'
_FENCE = '"""'


def _read_message() -> str:
    lines = [input(">>> ")]
    if not lines[0].startswith(_FENCE):
        return lines[0].strip()
    lines[0] = lines[0].removeprefix(_FENCE)
    while not lines[-1].endswith(_FENCE):
        lines.append(input("... "))
    return "\n".join(lines).removesuffix(_FENCE).strip()


def converse(
    session: everlite.Session,
    new_session: Callable[[], everlite.Session],
    answer: Callable[[everlite.Session, str], None],
) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing and history)

    print(_HELP, file=sys.stderr)
    if session.tokens:
        print(f"Resuming after {len(session.tokens)} tokens.", file=sys.stderr)
    while True:
        try:
            message = _read_message()
            if message in ("/exit", "/quit", "/bye"):
                return
            if message == "/clear":
                session = new_session()
            elif message in ("/help", "/?"):
                print(_HELP, file=sys.stderr)
            elif message:
                answer(session, message)
        except KeyboardInterrupt:  # the session keeps the answer as far as it was shown
            print(file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return
        except everlite.Error as error:
            print(f"everlite: {error}", file=sys.stderr)
