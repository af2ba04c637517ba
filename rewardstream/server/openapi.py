"""Builds the server's OpenAPI description: `openapi.yaml`, with what the config adds."""

from collections.abc import Sequence
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from ruamel.yaml import YAML

from infra.settings.schema import ServeSettings


def describe_api(rewards: Sequence[str], settings: ServeSettings) -> dict[str, Any]:
    """Return the description of a server that offers these rewards."""
    description: dict[str, Any] = YAML(typ="safe").load((files(__package__) / "openapi.yaml").read_text("utf-8"))
    description["info"]["version"] = version("rewardstream")
    keys = description["components"]["schemas"]["ScoreRequest"]["properties"]
    keys["samples"]["maxItems"] = settings.max_samples
    if rewards:
        keys["rewards"]["items"]["enum"] = list(rewards)
    else:
        del keys["rewards"]
    if settings.tokens:
        description["paths"]["/v1/score"]["post"]["security"] = [{"teamToken": []}]
    return description
