"""Serving the page's own files, and Plotly's JavaScript from the package `plotly`."""

import asyncio
import gzip
import json
import re
from functools import cache
from importlib import metadata
from pathlib import Path

from aiohttp import web

_STATIC = Path(__file__).with_name("static")
_CONTENT_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
# Plotly adds an inline style sheet for maps, unless the page has an element with its id. The page draws no maps, and
# its security policy forbids inline styles. So the script is sent with a first line that adds such an element.
_STYLE_ID = re.compile(rb'getElementById\("([0-9a-f]{64})"\)')
# Plotly's core draws lines and dots. The script ends by setting up some 50 other kinds of charts, which takes a browser
# a second. So that list is emptied. A version in which the list is not found works too, and only starts more slowly.
_OTHER_KINDS = re.compile(rb"\.register\(\[(?:[\w$]+\(\),){30,}[\w$]+\(\)\]\)")


def asset_routes() -> list[web.RouteDef]:
    return [web.get("/plotly.js", _plotly), web.get(r"/{name:((\w+/)?\w+\.(js|css))?}", _static)]


async def _static(request: web.Request) -> web.Response:
    if not (file := _STATIC / (request.match_info["name"] or "index.html")).is_file():
        raise web.HTTPNotFound
    return web.Response(text=file.read_text(encoding="utf-8"), content_type=_CONTENT_TYPES[file.suffix])


async def _plotly(request: web.Request) -> web.Response:
    """Send the library, which has almost 5 MB. It goes compressed, and a browser keeps it until its version changes."""
    headers = {"ETag": f'"{metadata.version("plotly")}"', "Cache-Control": "no-cache", "Vary": "Accept-Encoding"}
    if request.headers.get("If-None-Match") == headers["ETag"]:
        return web.Response(status=304, headers=headers)
    body = await asyncio.to_thread(_compressed_plotly)
    if "gzip" in request.headers.get("Accept-Encoding", ""):
        headers["Content-Encoding"] = "gzip"
    else:
        body = gzip.decompress(body)
    return web.Response(body=body, content_type="text/javascript", charset="utf-8", headers=headers)


@cache
def _compressed_plotly() -> bytes:
    path = metadata.distribution("plotly").locate_file("plotly/package_data/plotly.min.js")
    script = _OTHER_KINDS.sub(b".register([])", Path(str(path)).read_bytes())
    ids = json.dumps([found.decode() for found in _STYLE_ID.findall(script)])
    prelude = f'for (const id of {ids}) document.head.append(Object.assign(document.createElement("meta"), {{ id }}));'
    return gzip.compress(prelude.encode() + b"\n" + script, compresslevel=2)
