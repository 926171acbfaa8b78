"""The chat page. Its files in web/ are joined into one response, so that nothing but / need be open without a key."""

import base64
import hashlib
import re
from importlib import resources

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

_POLICY = (
    "default-src 'none'",
    "base-uri 'none'",
    "connect-src 'self'",
    "img-src data:",
    "frame-ancestors 'none'",
    "form-action 'none'",
    "require-trusted-types-for 'script'",  # no string can be assigned as markup
)


def _read(name: str) -> str:
    return resources.files(__package__).joinpath("web").joinpath(name).read_text("utf-8")


def _joined() -> str:
    html = _read("index.html")
    html = re.sub(r'<link rel="stylesheet" href="(.+?)">', lambda link: f"<style>{_read(link[1])}</style>", html)
    return re.sub(r'<script src="(.+?)">', lambda script: f"<script>{_read(script[1])}", html)


def _allowing(tag: str, html: str) -> str:
    """The directive that lets the browser run the page's own scripts or styles, and no others."""
    sources = []
    for code in re.findall(rf"<{tag}>(.*?)</{tag}>", html, re.DOTALL):
        digest = hashlib.sha256(code.encode()).digest()
        sources.append(f"'sha256-{base64.b64encode(digest).decode()}'")
    return f"{tag}-src {' '.join(sources)}"


async def chat_page(_: Request) -> Response:
    html = _joined()
    policy = [*_POLICY, _allowing("script", html), _allowing("style", html)]
    return HTMLResponse(html, headers={"content-security-policy": "; ".join(policy)})
