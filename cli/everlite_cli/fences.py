"""Triple quotes, which open and close several typed lines of a message or of a system prompt."""

import re

_FENCE = '"""'
_OPENING = re.compile(rf"(/(set )?system +)?{_FENCE}")


def is_open(text: str) -> bool:
    opening = _OPENING.match(text)
    if not opening:
        return False
    body = text[opening.end() :]
    starts_with_docstring = f"{_FENCE}\n" in body and body.count(_FENCE) % 2 == 1  # pasted code
    return not body.rstrip().endswith(_FENCE) and not starts_with_docstring


def unfenced(text: str) -> str:
    """Without its fences, or blank lines at either end. The first line keeps its indentation."""
    text = text.rstrip()
    if text.startswith(_FENCE) and text[len(_FENCE) :].endswith(_FENCE):
        text = text[len(_FENCE) : -len(_FENCE)].rstrip()
    return re.sub(r"\A\s*\n", "", text)
