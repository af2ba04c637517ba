"""Reading `trainer.weights_url`, and keeping its credentials out of messages."""

import json
import os
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote

# A password may have any character, since cloud providers' secret keys have slashes.
_URL = re.compile(
    r"(?P<scheme>[^/]*://)?(?P<login>(?P<user>[^/@:?]*)(:(?P<password>[^@]*(@[^@?]*)*))?@)?(?P<path>[^?]*)(\?(?P<query>.*))?",
    re.DOTALL,
)
_S3_SCHEMES = ("s3://", "s3a://")
_SECRET_NAME = re.compile("key|secret|token|password|credential|connection_string|sig", re.IGNORECASE)
_SHORTEST_SECRET = 6  # A shorter text occurs within words, or is a switch such as TOKENIZERS_PARALLELISM=false.
_LOGIN_IN_TEXT = re.compile(r"(?<=://)[^/@\s]+@")


@dataclass(frozen=True)
class StoreAddress:
    """An fsspec URL with the options of its driver. `str` gives the URL without its login and options."""

    url: str = field(repr=False)
    options: dict[str, Any] = field(repr=False)
    shown: str
    secrets: tuple[str, ...] = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> "StoreAddress":
        """The query's entries become the driver's options. For S3, a login becomes the options `key` and `secret`."""
        match = _URL.fullmatch(text.strip())
        assert match, "the pattern matches any text"
        scheme, login, path = (match["scheme"] or "").lower(), match["login"] or "", match["path"]
        user, password = unquote(match["user"] or ""), unquote(match["password"] or "")
        entries = (entry.partition("=") for entry in (match["query"] or "").split("&") if entry)
        query = {unquote(name): unquote(value) for name, _, value in entries}
        secrets = [user, password, *(value for name, value in query.items() if _SECRET_NAME.search(name + value))]
        options = {name: _typed(name, value) for name, value in query.items()}
        if scheme in _S3_SCHEMES:
            # The caller repeats a request that has failed, and says why it waits. botocore would do so in silence.
            options.setdefault("config_kwargs", {"retries": {"total_max_attempts": 1}})
            options |= {"key": user, "secret": password} if login else {}
            login = ""
        return cls(scheme + login + path, options, (scheme + path).rstrip("/"), tuple(filter(None, secrets)))

    def __str__(self) -> str:
        return self.shown

    def redact(self, text: str) -> str:
        """Remove the URL's and the environment's credentials from a driver's error message."""
        variables = (value for name, value in os.environ.items() if _SECRET_NAME.search(name))
        secrets = [*self.secrets, *(value for value in variables if len(value) >= _SHORTEST_SECRET)]
        for secret in sorted(secrets, key=len, reverse=True):
            forms = f"{re.escape(secret)}|{re.escape(quote(secret, safe=''))}"
            text = re.sub(forms if len(secret) >= _SHORTEST_SECRET else rf"\b({forms})\b", "***", text)
        return _LOGIN_IN_TEXT.sub("***@", text)


def _typed(name: str, value: str) -> Any:
    """Return an option's value as JSON reads it, such as `false` or `22`, or else as text. A secret is always text."""
    try:
        return value if _SECRET_NAME.search(name) else json.loads(value)
    except ValueError:
        return value
