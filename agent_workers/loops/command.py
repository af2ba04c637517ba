"""The loop `command`, which runs a program that reaches the policy through the gateway."""

import json
import math
import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from agent_workers.conversation import Conversation
from agent_workers.loops.crashes import AgentCrash, checked_on_error
from agent_workers.loops.programs.last_line import is_from_the_policy, last_object
from agent_workers.loops.programs.running import run_program
from infra.processes import describe_exit
from infra.settings.schema import ENV_PREFIX

_ENDING_CHARACTERS = 800


class CommandLoop:
    """A loop that runs a program once for each rollout. The program gets the row as JSON on its standard input."""

    default_concurrency = 64

    def __init__(
        self,
        run: str | Sequence[Any],
        on_error: float | None = None,
        model: str | None = None,
        env: Mapping[str, Any] | None = None,
    ) -> None:
        words = shlex.split(run) if isinstance(run, str) else run
        if not words or not isinstance(words, list | tuple):
            raise ValueError("run must be a program and its arguments, such as [python, my_agent.py]")
        if not isinstance(env or {}, Mapping):
            raise ValueError("env must map the names of variables to their values, such as {MODE: quick}")
        self._command = [str(word) for word in words]
        self._on_error = checked_on_error(on_error)
        self._model = None if model is None else str(model)
        self._variables = {name: str(value) for name, value in (env or {}).items()}

    async def __call__(self, chat: Conversation) -> None:
        state = chat._state
        row = {name: getattr(state.row, name) for name in ("prompt", "ground_truth", "data_source", "extra")}
        environment = _environment(chat.base_url, chat._issue_key(self._model), self._variables)
        end = await run_program(self._command, state.folder, environment, f"{json.dumps(row, default=str)}\n".encode())
        if end.status:
            raise _crash(end.status, end.errors.decode(errors="replace"), self._on_error)
        if not (printed := last_object(end.output)):
            return
        if not is_from_the_policy(printed, [turn.reply.text for turn in state.turns], chat._gateway_access().replies):
            chat.evidence.update(printed.value)
        elif isinstance(reward := printed.value.get("reward"), int | float) and -math.inf < reward < 0:
            chat.reward(reward)  # Otherwise the policy could erase a punishment by writing its line in advance.


def _crash(status: int, standard_error: str, reward: float | None) -> AgentCrash:
    whole = standard_error.strip()
    ending = whole[-_ENDING_CHARACTERS:]
    if ending != whole:  # Start with a whole line, if there is one.
        ending = ending.partition("\n")[2].lstrip() or ending
    message = f"its program {describe_exit(status)}" + (ending and f". Its standard error ends: {ending}")
    return AgentCrash(message, standard_error if len(standard_error) > _ENDING_CHARACTERS else None, reward)


def _environment(base_url: str, key: str, variables: Mapping[str, str]) -> dict[str, str]:
    """Return the program's environment variables, which lead the SDKs to the gateway.

    Our own variables are left out, because they may hold the password of Redis.
    """
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ENV_PREFIX)}
    inherited.pop("ANTHROPIC_AUTH_TOKEN", None)  # Anthropic's clients would send this token in place of the key.
    environment = inherited | dict(variables)
    exempt = environment.get("no_proxy") or environment.get("NO_PROXY")
    no_proxy = exempt if exempt == "*" else ",".join(filter(None, [exempt, urlsplit(base_url).hostname]))
    return environment | {
        "OPENAI_BASE_URL": base_url,
        "OPENAI_API_BASE": base_url,
        "OPENAI_API_KEY": key,
        "ANTHROPIC_BASE_URL": base_url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": key,
        "no_proxy": no_proxy,
        "NO_PROXY": no_proxy,
    }
