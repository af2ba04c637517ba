"""Making a file's paths relative to the file. Those in arguments and variables are relative to the shell."""

import os
from pathlib import Path
from typing import Any


class Anchor:
    """It changes values in place, before they are validated, and passes over any that have the wrong form."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def config(self, values: dict[str, Any]) -> None:
        data, scoring, trainer = (_section(values, name) for name in ("data", "scoring", "trainer"))
        for holder, key in ((values, "output"), (data, "train"), (data, "eval")):
            if key in holder:
                holder[key] = self.path(holder[key])
        self._model(values.get("model"), "name")
        for pool in (scoring, *_section(scoring, "pools").values()):
            self._code(pool, "manager")
        self._model(trainer, "reference")
        for key in ("advantage", "loss"):
            self._code(trainer, key)
        for reward in self._named_code(_section(values, "rewards")):
            self._model(reward.get("kwargs") if reward.get("use") == "model" else None, "name")

    def agents(self, agents: dict[str, Any]) -> None:
        for agent in self._named_code(agents):
            kwargs = _section(agent, "kwargs")
            self._code(kwargs, "tools")
            tools = kwargs.get("tools")
            for place, tool in enumerate(tools if isinstance(tools, list) else ()):
                self._code(tool, "use")
                if isinstance(tool, str) and ".py:" in tool:
                    kwargs["tools"][place] = self.path(tool)

    def path(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.path(item) for item in value]
        if isinstance(value, dict) and "file" in value:
            return {**value, "file": self.path(value["file"])}
        return str(self._folder / os.path.expanduser(value)) if isinstance(value, str) and value else value

    def _named_code(self, entries: dict[str, Any]) -> list[dict[str, Any]]:
        entries.update({name: {"use": entry} for name, entry in entries.items() if isinstance(entry, str)})
        found = [entry for entry in entries.values() if isinstance(entry, dict)]
        for entry in found:
            self._code(entry, "use")
            self._model(entry.get("server"), "model")
            self._model(entry.get("server"), "tokenizer")
        return found

    def _code(self, holder: Any, key: str) -> None:
        if isinstance(holder, dict) and isinstance(use := holder.get(key), str) and ".py:" in use:
            holder[key] = self.path(use)

    def _model(self, holder: Any, key: str) -> None:
        name = holder.get(key) if isinstance(holder, dict) else None
        if isinstance(name, str) and (name.startswith((".", "~")) or os.path.isdir(self.path(name))):
            holder[key] = self.path(name)


def _section(values: dict[str, Any], name: str) -> dict[Any, Any]:
    return values[name] if isinstance(values.get(name), dict) else {}
