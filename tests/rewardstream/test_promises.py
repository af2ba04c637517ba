"""The names, commands and config keys that users rely on. Add to these lists, and change nothing in them.

An addition to the product must be listed here too, so that nothing becomes public by accident.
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
from infra import usercode
from infra.settings.schema import TrainerSettings
from reward_workers.builtins import BUILTINS as REWARDS
from reward_workers.builtins import WITH_A_SERVER
from reward_workers.managers import BUILTIN_MANAGERS
from rewardstream.cli import app
from tests.support.keys import config_keys, section_in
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
    "branches": [[{"role": "assistant", "content": ""}]],
    "turn_rewards": None,
    "reply_lengths": None,
}
ATTRIBUTES = {
    "Conversation": "messages evidence extra ground_truth data_source base_url api_key",
    "PerToken": "values",
    "PerTurn": "values",
    "Reply": "text stop_reason starts_in_thought reasoning final",
    "Sample": " ".join([*SAMPLE, "reasoning", "final", "reply_count"]),
    "Score": "status reward rewards metrics error",
}
EXCEPTIONS = ("InputError", "RunError", "ServerError", "Unavailable")

# The keys of each built-in's `kwargs`, with their defaults. `**` stands for keys that the built-in passes on.
CLIP = "clip_low=0.2, clip_high=0.2, dual_clip=3"
JUDGE = "attempts=2, request=None"
BUILT_INS = {
    "loop": {
        "single_turn": "",
        "tools": "tools, **limits",
        "user": "instructions, max_user_turns=4, end='[[END]]', request=None, tools=(), **limits",
        "command": "run, on_error=None, model=None, env=None",
        "gym": "env, env_kwargs=None, max_turns=50, on_error=None",
    },
    "tool": {"calculator": "expression", "python": "sandbox=True, **limits"},
    "reward": {
        "math": "",
        "code": "sandbox=True, partial=False, shared=False, tolerance=1e-6, **limits",
        "exact": "ignore_case=False",
        "regex": "pattern=None",
        "length": "limit=512, target=0, unit='words'",
        "environment": "",
        "model": "name, batch_tokens=None, dtype=None, **reading",
        "teacher": "name, batch_tokens=None, dtype=None",
        "judge": f"template, pattern=None, labels=None, scale=(0, 1), {JUDGE}",
        "rubric": f"criteria=(), column=None, instructions='', max_characters=None, {JUDGE}",
        "ranking": f"instructions='', max_characters=None, {JUDGE}",
    },
    "served reward": {"model": "name=None, **reading", "teacher": ""},
    "manager": {"weighted": "", "dapo": "buffer=None, penalty=1"},
    "loss": {
        "clipped": CLIP,
        "decoupled": f"{CLIP}, max_weight=2",
        "gspo": "clip_low=3e-4, clip_high=4e-4, dual_clip=3, max_weight=2",
    },
}
# The parameters through which a worker or the trainer gives a user's function, or a built-in, what it asks for.
LOSS_INPUTS = "log_probs sampler_log_probs old_log_probs advantages advantage teacher_log_probs"
GIVEN = f"chat chat_model sample router reward_timeout student rewards weights max_tokens {LOSS_INPUTS}".split()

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
    "eval": (ON_A_CONFIG, {"--checkpoint": None, "--model": None, "--here": False, "--queue": False}),
    "rescore": (ON_A_CONFIG, {"--reward": MANY, "--here": False, "--queue": False}),
    "jobs work": (ON_A_CONFIG, {"--until-done": False, "--fail-on-signal": False}),
    "jobs list": (ON_A_CONFIG, {}),
    "jobs retry": (ON_A_CONFIG, {"--id": MANY}),
    "dead list": (ON_A_CONFIG, {}),
    "dead retry": (ON_A_CONFIG, {"--id": MANY}),
}

# Each section's keys, with their defaults. A tuple has the words that a key takes, its default first.
REQUIRED = "required"
SOURCE = {"file": None, "hub": None, "name": None, "split": "train", "weight": None, "data_source": None}
SOURCE_COLUMNS = {"prompt": None, "ground_truth": None, "data_source": None}
POOL = {"workers": 1, "devices": [], "manager": "weighted", "manager_kwargs": {}}
SERVERS = {"urls": [], "api_key_env": None, "devices": [], "command": ["vllm", "serve"], "args": []}
SERVER = SERVERS | {
    "model": REQUIRED,
    "replicas": 0,
    "router": "naive",
    "tokenizer": None,
    "requests_per_minute": None,
    "tokens_per_minute": None,
    "concurrency": None,
}
SECTIONS = {
    "": {"run": "default", "output": None, "seed": 0, "model": None, "data": None, "trainer": None}
    | {"agents": {}, "rewards": {}},
    "redis": {"url": None, "lease": 30},
    "model": {"name": REQUIRED, "attention": ("auto", "sdpa", "eager", "flash_attention_2", "flash_attention_3")},
    "data": {"train": REQUIRED, "eval": [], "shuffle": True, "max_prompt_tokens": None, "overlong": ("skip", "error")},
    "data.train": SOURCE,
    "data.train.columns": SOURCE_COLUMNS,
    "data.eval": SOURCE,
    "data.eval.columns": SOURCE_COLUMNS,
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
        "dtype": (None, "bfloat16", "float32"),
    },
    "rollout.gateway": {"host": "127.0.0.1", "port": 0, "advertised_host": None},
    "agents.NAME": {"use": REQUIRED, "kwargs": {}, "timeout": 300, "server": None, "concurrency": None},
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
        "lookahead": None,
        "credit": ("sample", "turn"),
        "discount": 1,
        "weights_url": None,
        "weights_cache": None,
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


def built_ins(kind):
    """Return the built-ins of a kind by name, each as a function or as its `module:name`."""
    return {
        "loop": LOOPS,
        "tool": TOOLS,
        "reward": REWARDS,
        "served reward": {name: use for name, use in WITH_A_SERVER.items() if use != REWARDS[name]},
        "manager": BUILTIN_MANAGERS,
        "loss": {name: f"trainer.algorithms.losses.{name}:{name}" for name in BUILT_INS["loss"]},
    }[kind]


@pytest.mark.parametrize("kind", BUILT_INS)
def test_built_ins_keep_their_names_and_kwargs(kind):
    def defaults(function):
        parameters = inspect.signature(function).parameters.values()
        return {"**" if p.kind is p.VAR_KEYWORD else p.name: p.default for p in parameters if p.name not in GIVEN}

    found = {name: usercode.load(use) if isinstance(use, str) else use for name, use in built_ins(kind).items()}
    promised = {name: eval(f"lambda {kwargs}: None") for name, kwargs in BUILT_INS[kind].items()}
    assert {name: defaults(each) for name, each in found.items()} == {n: defaults(f) for n, f in promised.items()}


def test_advantages_and_losses_keep_their_names_and_inputs(tmp_path):
    inputs = ", ".join(LOSS_INPUTS.split())
    (tmp_path / "mine.py").write_text(f"def loss({inputs}):\n    return sum([{inputs}])\n")
    losses = ("clipped", "gspo", "decoupled", f"{tmp_path}/mine.py:loss")
    for advantage, loss in zip(("grpo", "dr_grpo", "rloo", "grpo"), losses, strict=True):
        settings = TrainerSettings(steps=1, advantage=advantage, loss=loss)
        assert Advantage(settings) and Loss(settings)


def test_every_public_name_is_listed():
    listed = {*CALLS, *EXCEPTIONS, *(f"{name}.{key}" for name, keys in ATTRIBUTES.items() for key in keys.split())}
    assert set(rewardstream.__all__) == {name.partition(".")[0] for name in listed}
    classes = [name for name in rewardstream.__all__ if inspect.isclass(exported(name)) and name not in EXCEPTIONS]
    assert {f"{name}.{key}" for name in classes for key in dir(exported(name)) if key[0] != "_"} - listed == set()


def test_every_command_and_flag_is_listed():
    def flags(command, name):
        found = {name: {flag for each in command.params for flag in each.opts if flag.startswith("-")}}
        for word, inner in getattr(command, "commands", {}).items():
            found |= flags(inner, f"{name} {word}".strip())
        return found

    promised = {"jobs": set(), "dead": set()} | {name: set(options) for name, (_, options) in COMMANDS.items()}
    assert flags(typer.main.get_command(app), "") == promised


def test_every_config_key_is_listed():
    listed = {f"{section}.{key}".lstrip(".") for section, keys in SECTIONS.items() for key in keys}
    assert {key for key, field in config_keys().items() if not section_in(field.annotation)} - listed == set()
