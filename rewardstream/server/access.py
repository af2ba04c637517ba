"""Finds out which team a request comes from."""

import hashlib

from aiohttp import web

from infra.addresses import is_loopback
from infra.settings.schema import ServeSettings
from rewardstream.server.refusals import RefusedRequest

LOCAL_TEAM = "local"
"""The team of every caller of a server without tokens."""


class TeamTokens:
    """The teams of a server, by their bearer tokens."""

    def __init__(self, settings: ServeSettings) -> None:
        # Digests are compared, so the time that a comparison takes says nothing about a token.
        self._teams = {_digest(token): team for team, token in settings.team_tokens}
        self.teams = list(settings.tokens) or [LOCAL_TEAM]

    def describe(self) -> str:
        """Say who may score. A team whose variable is empty or misspelt is missing from this line."""
        if not self._teams:
            return "No tokens are set, so any program on this machine may score."
        return f"Teams with a token: {', '.join(sorted(self.teams))}."

    def team_of(self, request: web.Request) -> str:
        """Return the caller's team, or raise RefusedRequest."""
        if not self._teams:
            _refuse_web_pages(request)
            return LOCAL_TEAM
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            problem = "this server needs your team's token, in the header `Authorization: Bearer TOKEN`"
        elif team := self._teams.get(_digest(token.strip())):
            return team
        else:
            problem = "no team has this token"
        raise RefusedRequest(401, problem, headers={"WWW-Authenticate": "Bearer"})


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="backslashreplace")).digest()


def _refuse_web_pages(request: web.Request) -> None:
    """Refuse a request that a browser has made for a web page, or that a proxy has passed on from another machine."""
    host = request.host.lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if "Origin" in request.headers or not is_loopback(name):
        raise RefusedRequest(403, "without serve.tokens, only a program that calls localhost may score")
