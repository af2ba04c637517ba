"""Resolves the paths in a config file against the file's folder.

Paths in arguments and variables do not pass through here, so they stay relative to the working directory.
"""

import os
from pathlib import Path
from typing import Any

from infra.settings.builtin_rewards import reward_traits

_CODE_KWARG = {"gym": "env"}
"""For each built-in loop that loads a user's code, the argument that names the code."""


class PathResolver:
    """A rewriter that makes the paths in a config's raw values absolute, in place.

    It runs before validation, so it skips any value of the wrong form and leaves the error to the schema.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def resolve_config(self, values: dict[str, Any]) -> None:
        """Resolve the paths in every section but `agents`, which may come from a file in another folder."""
        data, scoring, trainer = (_section(values, name) for name in ("data", "scoring", "trainer"))
        for section, key in ((values, "output"), (data, "train"), (data, "eval"), (trainer, "weights_cache")):
            if key in section:
                section[key] = self.path(section[key])
        self._resolve_model(values.get("model"), "name")
        for pool in (scoring, *_section(scoring, "pools").values()):
            self._resolve_code(pool, "manager")
        self._resolve_model(trainer, "reference")
        for key in ("advantage", "loss"):
            self._resolve_code(trainer, key)
        for reward in self._resolve_entries(_section(values, "rewards")):
            if reward_traits(str(reward.get("use"))).is_model:
                self._resolve_model(reward.get("kwargs"), "name")

    def resolve_agents(self, agents: dict[str, Any]) -> None:
        for agent in self._resolve_entries(agents):
            kwargs = _section(agent, "kwargs")
            self._resolve_code(kwargs, "tools")
            if key := _CODE_KWARG.get(str(agent.get("use"))):
                self._resolve_code(kwargs, key)
            tools = kwargs.get("tools")
            for place, tool in enumerate(tools if isinstance(tools, list) else ()):
                self._resolve_code(tool, "use")
                if isinstance(tool, str) and ".py:" in tool:
                    kwargs["tools"][place] = self.path(tool)

    def path(self, value: Any) -> Any:
        """Return a path, a `{file: PATH}` or a list of either, made absolute."""
        if isinstance(value, list):
            return [self.path(item) for item in value]
        if isinstance(value, dict) and "file" in value:
            return {**value, "file": self.path(value["file"])}
        return str(self._folder / os.path.expanduser(value)) if isinstance(value, str) and value else value

    def _resolve_entries(self, entries: dict[str, Any]) -> list[dict[str, Any]]:
        """Resolve the code and servers of rewards or agents, and return their entries. `NAME: USE` is written out."""
        entries.update({name: {"use": entry} for name, entry in entries.items() if isinstance(entry, str)})
        found = [entry for entry in entries.values() if isinstance(entry, dict)]
        for entry in found:
            self._resolve_code(entry, "use")
            self._resolve_model(entry.get("server"), "model")
            self._resolve_model(entry.get("server"), "tokenizer")
        return found

    def _resolve_code(self, section: Any, key: str) -> None:
        """Resolve a `file.py:name`. The name of a built-in or a module stays as it is."""
        if isinstance(section, dict) and isinstance(use := section.get(key), str) and ".py:" in use:
            section[key] = self.path(use)

    def _resolve_model(self, section: Any, key: str) -> None:
        """Resolve a model's name if it is a folder. A name on the hub stays as it is."""
        name = section.get(key) if isinstance(section, dict) else None
        if isinstance(name, str) and (name.startswith((".", "~")) or os.path.isdir(self.path(name))):
            section[key] = self.path(name)


def _section(values: dict[str, Any], name: str) -> dict[Any, Any]:
    return values[name] if isinstance(values.get(name), dict) else {}
