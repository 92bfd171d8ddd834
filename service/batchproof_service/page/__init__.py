"""The page at `/`: one document, whose policy lets only its own script and style run."""

import base64
import hashlib
from importlib.resources import files


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


# They become one script, in which each part uses only those before it.
_PARTS = (
    "words", "server", "image", "rows", "form", "reasons", "answer", "proof", "drift", "panel",
    "page",
)  # fmt: skip
_SCRIPT = "\n".join(['"use strict";', *(_read(f"{part}.js") for part in _PARTS)])
_STYLE = _read("page.css")
_POLICY = (
    f"default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'; "
    f"script-src {_source(_SCRIPT)}; style-src {_source(_STYLE)}"
)

PAGE = _read("page.html").replace("/* style */", _STYLE).replace("/* script */", _SCRIPT).encode()
PAGE_HEADERS = [
    (b"content-type", b"text/html; charset=utf-8"),
    (b"content-security-policy", _POLICY.encode()),
]
