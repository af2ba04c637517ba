"""What users rely on since the first release. Add to these lists, and change nothing in them.

An addition to the product passes these tests, as long as older calls, commands and configs stay valid.
"""

import dataclasses
import inspect
from functools import reduce
from typing import Literal, get_args, get_origin

import pytest
import typer.main

import rewardstream
from agent_workers.agents import BUILTINS as LOOPS
from agent_workers.tools.toolbox import BUILTINS as TOOLS
from infra.settings.schema import TrainerSettings
from reward_workers.builtins import BUILTINS as REWARDS
from reward_workers.managers import BUILTIN_MANAGERS
from rewardstream.cli import app
from tests.support.keys import config_keys
from trainer.algorithms.loading import Advantage, Loss

# Three constructors are not promised: workers create ChatModel and Conversation, and `start` or `connect` a Client.
CALLS = {
    "ChatModel.chat": "async self, messages, schema=None, *, attempts=3, **request",
    "Client.start": "rewards, workers=1, *, patience=120, **scoring",
    "Client.connect": "url, run='default', *, patience=120, token=None, rewards=None",
    "Client.score": "self, samples",
    "Client.ascore": "async self, samples",
    "Client.for_verl": "self, *, on_failure",
    "Client.for_trl": "self, *, on_failure, ground_truth='ground_truth'",
    "Client.close": "self",
    "Client.__enter__": "self",
    "Client.__exit__": "self, *_",
    "Conversation.add": "self, role, content",
    "Conversation.generate": "async self, *, max_tokens=None, stop=None",
    "Conversation.fork": "self",
    "Conversation.reward": "self, value",
    "PerToken": "values",
    "PerTurn": "values",
    "Reply": "text, stop_reason, starts_in_thought=False",
    "Score": "status, reward, rewards, metrics, error",
    "Tools": "tools, *, max_turns=8, max_calls=8, tool_timeout=30, max_output=2000",
    "Tools.converse": "async self, chat",
    "Unavailable": "retry_after=1, reason=''",
    "manager": "name",
    "passes_tests": "response, tests, **limits",
}
SAMPLE = {
    "prompt": "",
    "response": "",
    "messages": [{"role": "assistant", "content": ""}],
    "ground_truth": None,
    "data_source": None,
    "extra": {},
    "evidence": {},
    "token_count": None,
    "stop_reason": None,
    "step": None,
    "starts_in_thought": False,
}
ATTRIBUTES = {
    "Conversation": "messages evidence extra ground_truth data_source base_url api_key",
    "Reply": "text stop_reason starts_in_thought reasoning final",
    "Sample": " ".join([*SAMPLE, "reasoning", "final", "branches", "turn_rewards", "reply_count", "reply_lengths"]),
    "Score": "status reward rewards metrics error",
}
EXCEPTIONS = ("InputError", "RunError", "ServerError", "Unavailable")

# Each command's arguments, and its options with their defaults. False is a flag, and MANY may be repeated.
MANY = "none, or several"
ON_A_CONFIG = ("one", MANY)
COMMANDS = {
    "": ((), {"--version": False}),
    "init": (("one",), {}),
    "run": (ON_A_CONFIG, {"--fresh": False}),
    "producer": (ON_A_CONFIG, {"--fail-on-signal": False}),
    "agent-worker": (ON_A_CONFIG, {"--replica": 0, "--fail-on-signal": False}),
    "reward-worker": (ON_A_CONFIG, {"--pool": None, "--replica": 0, "--debug": False, "--fail-on-signal": False}),
    "trainer": (ON_A_CONFIG, {"--fresh": False, "--fail-on-signal": False}),
    "score": (
        ("one",),
        {"--reward": MANY, "--config": None, "--workers": None, "--timeout": None}
        | {"--patience": 120, "--out": None, "--debug": False},
    ),
    "serve": (ON_A_CONFIG, {"--host": "127.0.0.1", "--port": 8080}),
    "check": (ON_A_CONFIG, {"--debug": False}),
    "status": (ON_A_CONFIG, {"--json": False, "--watch": False}),
    "dashboard": (ON_A_CONFIG, {"--port": 8765, "--host": "127.0.0.1"}),
    "eval": (ON_A_CONFIG, {"--checkpoint": None, "--here": False, "--queue": False}),
    "rescore": (ON_A_CONFIG, {"--reward": MANY, "--here": False, "--queue": False}),
    "jobs work": (ON_A_CONFIG, {"--until-done": False, "--fail-on-signal": False}),
    "jobs list": (ON_A_CONFIG, {}),
    "jobs retry": (ON_A_CONFIG, {"--id": MANY}),
    "dead list": (ON_A_CONFIG, {}),
    "dead retry": (ON_A_CONFIG, {"--id": MANY}),
}

# Each section's keys, with their defaults. A tuple has the words that a key takes, its default first.
REQUIRED = "required"
SOURCE = {"file": None, "hub": None, "name": None, "split": "train"}
POOL = {"workers": 1, "devices": [], "manager": "weighted", "manager_kwargs": {}}
SERVERS = {"urls": [], "api_key_env": None, "devices": [], "command": ["vllm", "serve"], "args": []}
SERVER = SERVERS | {
    "model": REQUIRED,
    "replicas": 0,
    "tokenizer": None,
    "requests_per_minute": None,
    "tokens_per_minute": None,
    "concurrency": None,
}
SECTIONS = {
    "": {"run": "default", "output": None, "seed": 0, "model": None, "data": None, "trainer": None}
    | {"agents": {}, "rewards": {}},
    "redis": {"url": None, "lease": 30},
    "model": {"name": REQUIRED},
    "data": {"train": REQUIRED, "eval": [], "shuffle": True, "max_prompt_tokens": None, "overlong": ("skip", "error")},
    "data.train": SOURCE,
    "data.eval": SOURCE,
    "data.columns": {"prompt": "prompt", "ground_truth": None, "data_source": None},
    "rollout": SERVERS
    | {
        "backend": ("transformers", "vllm"),
        "replicas": 1,
        "agent": None,
        "concurrency": 512,
        "max_length": None,
        "workers": 1,
        "group_size": 8,
        "batch_size": 64,
        "max_new_tokens": 256,
        "temperature": 1,
        "top_p": 1,
        "top_k": 0,
        "min_p": 0,
        "repetition_penalty": 1,
        "stop": [],
        "system_prompt": None,
        "chat_template_kwargs": {},
    },
    "agents.NAME": {"use": REQUIRED, "kwargs": {}, "timeout": 300, "server": None},
    "agents.NAME.server": SERVER,
    "rewards.NAME": {
        "use": REQUIRED,
        "weight": 1,
        "timeout": 30,
        "kwargs": {},
        "data_sources": [],
        "scope": (None, "sample", "group"),
        "processes": 1,
        "concurrency": 256,
        "batch_size": 128,
        "memory_mb": None,
        "cache": False,
        "pool": "default",
        "server": None,
        "uses_gpu": None,
    },
    "rewards.NAME.server": SERVER,
    "scoring": POOL | {"mode": ("auto", "stream", "colocate"), "pools": {}, "cache_size": 100_000},
    "scoring.pools.NAME": POOL | {"shadow": False},
    "serve": {"tokens": {}, "max_samples": 4096, "patience": 120},
    "trainer": {
        "steps": REQUIRED,
        "groups_per_step": 8,
        "max_staleness": 1,
        "max_failed": 0.5,
        "max_dropped": 0,
        "advantage": "grpo",
        "loss": "clipped",
        "loss_kwargs": {},
        "average": (None, "tokens", "samples", "constant"),
        "kl": 0,
        "reference": None,
        "mask_truncated": False,
        "learning_rate": 1e-6,
        "warmup_steps": 0,
        "schedule": ("constant", "linear", "cosine"),
        "weight_decay": 0,
        "max_grad_norm": 1,
        "minibatches": 1,
        "passes": 1,
        "devices": [],
        "parallel": ("ddp", "fsdp"),
        "lora": None,
        "gradient_checkpointing": False,
        "micro_batch_tokens": 4096,
        "eval_every": None,
        "eval_samples": 1,
        "eval_checkpoints": False,
        "pass_mark": 1,
        "checkpoint_every": 50,
        "keep_checkpoints": 3,
        "archive": True,
        "trackers": ([], "tensorboard", "wandb"),
    },
    "trainer.lora": {"rank": 16, "alpha": 32, "modules": []},
}


def exported(name):
    assert name.partition(".")[0] in rewardstream.__all__
    return reduce(getattr, name.split("."), rewardstream)


def broken_parameters(function, promised):
    """Return the parameters that are gone, have moved or have another default, and new ones that are required."""
    old, new = (inspect.signature(f).parameters for f in (eval(f"lambda {promised}: None"), function))

    def is_kept(place, before):
        if before.kind in (before.VAR_POSITIONAL, before.VAR_KEYWORD):
            return any(now.kind is before.kind for now in new.values())
        if (now := new.get(before.name)) is None or before.default not in (before.empty, now.default):
            return False
        if before.kind is before.KEYWORD_ONLY:
            return now.kind in (now.KEYWORD_ONLY, now.POSITIONAL_OR_KEYWORD)
        return now.kind is before.kind and list(new).index(now.name) == place

    needed = [p.name for p in new.values() if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    changed = [before.name for place, before in enumerate(old.values()) if not is_kept(place, before)]
    return changed + [name for name in needed if name not in old or old[name].default is not old[name].empty]


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda a, b=1, *, c=2: None, set()),
        (lambda a=0, b=1, c=2, *more, d=3, **others: None, set()),
        (lambda a, b=1: None, {"c"}),
        (lambda a, b=2, *, c=2: None, {"b"}),
        (lambda a, b, *, c=2: None, {"b"}),
        (lambda a, new=0, b=1, *, c=2: None, {"b"}),
        (lambda a, *, b=1, c=2: None, {"b"}),
        (lambda a, b=1, *, c=2, new: None, {"new"}),
    ],
)
def test_only_a_change_that_breaks_a_caller_is_refused(function, broken):
    assert set(broken_parameters(function, "a, b=1, *, c=2")) == broken


@pytest.mark.parametrize("name", CALLS)
def test_calls_stay_valid(name):
    assert broken_parameters(exported(name), CALLS[name].removeprefix("async ")) == []
    assert inspect.iscoroutinefunction(exported(name)) == CALLS[name].startswith("async ")


def test_a_sample_takes_its_fields_by_name_and_needs_none():
    sample = exported("Sample")
    assert {name: getattr(sample(), name) for name in SAMPLE} == SAMPLE
    assert set(SAMPLE) <= set(inspect.signature(sample).parameters)


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_attributes_stay(name):
    kind = exported(name)
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    readable = [key for key in dir(kind) if not callable(getattr(kind, key))]
    assert set(ATTRIBUTES[name].split()) <= {*fields, *readable}


def test_exceptions_can_be_caught_apart():
    kinds = [exported(name) for name in EXCEPTIONS]
    assert all(issubclass(kind, Exception) for kind in kinds)
    assert [(a, b) for a in kinds for b in kinds if a is not b and issubclass(a, b)] == []
    assert exported("Unavailable")(5).retry_after == 5


@pytest.mark.parametrize("name", COMMANDS)
def test_command_lines_stay_valid(name):
    command = reduce(lambda group, word: group.commands[word], name.split(), typer.main.get_command(app))
    promised_arguments, promised_options = COMMANDS[name]
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    options = {flag: option for option in command.params if option not in arguments for flag in option.opts}

    found = [MANY if argument.nargs == -1 else "one" for argument in arguments]
    assert tuple(found[: len(promised_arguments)]) == promised_arguments
    assert sum(parameter.required for parameter in command.params) <= promised_arguments.count("one")
    for flag, default in promised_options.items():
        option = options[flag]
        assert (MANY if option.multiple else option.default, option.is_flag) == (default, default is False), flag


def words_in(annotation):
    inner = get_args(annotation)
    return set(inner) if get_origin(annotation) is Literal else set().union(*map(words_in, inner))


@pytest.mark.parametrize("section", SECTIONS)
def test_configs_stay_valid_and_keep_their_meaning(section):
    places = {key.rpartition("."): field for key, field in config_keys().items()}
    fields = {name: field for (place, _, name), field in places.items() if place == section}
    for name, promised in SECTIONS[section].items():
        default, *words = promised if isinstance(promised, tuple) else [promised]
        assert default == REQUIRED or fields[name].get_default(call_default_factory=True) == default, name
        assert set(words) <= words_in(fields[name].annotation), name
    assert [name for name in fields if fields[name].is_required() and SECTIONS[section].get(name) != REQUIRED] == []


def test_built_ins_keep_their_names():
    assert {"math", "code", "exact", "regex", "length", "model", "judge", "rubric", "ranking", "environment"} <= set(
        REWARDS
    )
    assert {"weighted", "dapo"} <= set(BUILTIN_MANAGERS)
    assert {"single_turn", "tools", "user", "command", "gym"} <= set(LOOPS)
    assert {"calculator", "python"} <= set(TOOLS)
    for advantage, loss in (("grpo", "clipped"), ("dr_grpo", "gspo"), ("rloo", "decoupled")):
        settings = TrainerSettings(steps=1, advantage=advantage, loss=loss)
        assert Advantage(settings) and Loss(settings)
