"""Reads the prompts that a drafter is trained on."""

from everlite import Error, read_text
from everlite.common.records import parse_json
from everlite.format.bundle import PathLike


def read_prompts(file: PathLike) -> list[str]:
    """One on each line: all as `{"prompt": ...}`, or all as plain text."""
    lines = [(number, line.strip()) for number, line in enumerate(read_text(file).split("\n"), 1) if line.strip()]
    if not lines:
        raise Error(f"{file} has no prompts; give one on each line")
    if not lines[0][1].startswith(("{", "[")):
        return [line for _, line in lines]
    prompts = []
    for number, line in lines:
        prompt = parse_json(line, f"line {number} of {file}").get("prompt")
        if not isinstance(prompt, str) or not prompt.strip():
            raise Error(f'line {number} of {file} must look like {{"prompt": "..."}}')
        prompts.append(prompt)
    return prompts
