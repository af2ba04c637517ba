"""Checks of the manual's links, keys, commands and examples. A new page or block is found and tested automatically."""

import ast
import asyncio
import contextlib
import inspect
import json
import os
import re
import shlex
import subprocess
from itertools import product
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import typer.main
from ruamel.yaml import YAML

from agent_workers.agents import BUILTINS as LOOPS
from infra import usercode
from infra.messages.types import Row
from infra.settings.load import load_config
from infra.settings.schema import ENV_PREFIX, Settings, TrainerSettings
from reward_workers.builtins import BUILTINS, WITH_A_SERVER
from rewardstream import Client, Sample
from rewardstream.cli import app
from tests.support.agents import SAMPLE_META, Script, rollouts
from tests.support.files import parse_jsonl, write_code, write_jsonl
from tests.support.keys import config_keys, section_in
from tests.support.pages import PAGES, Snippet, anchors, blocks, languages, links, rows, spans
from tests.support.parts import ROOT
from tests.support.processes import REWARDSTREAM
from tests.support.serving import DOCUMENTED_URL, ScoringServer, write_config
from trainer.algorithms.loading import Advantage, Loss

QUICKSTART = ROOT / "rewardstream/quickstart"
CLI = typer.main.get_command(app)
KEYS = config_keys()

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def each(snippets):
    """Return a decorator that runs a test on each of the snippets."""
    assert snippets, "the manual has such examples, so the search for them is broken"
    return pytest.mark.parametrize("snippet", snippets, ids=str)


@every_page
def test_links_lead_to_a_file_and_a_heading(page):
    for link in (link for link in map(urlsplit, links(page)) if not link.scheme):
        target = page.parent / link.path if link.path else page
        assert target.exists(), link.geturl()
        assert not link.fragment or link.fragment in anchors(target), link.geturl()


@every_page
def test_no_block_escapes_these_tests_by_its_language(page):
    assert languages(page) <= {"yaml", "python", "sh", "json", ""}


@each(blocks("json"))
def test_json_blocks_parse(snippet):
    assert parse_jsonl(snippet.text)


# Configs. test_settings.py loads the config files that are shipped, and test_compose.py loads the blocks for Compose.


@each([block for block in blocks("yaml") if not re.search("^services:", block.text, re.MULTILINE)])
def test_yaml_blocks_load_and_built_ins_take_their_kwargs(snippet, tmp_path):
    values = YAML(typ="safe", pure=True).load(snippet.text)
    values = {"agents": values} if isinstance(values, list) else values
    values = {"model": {"name": "MODEL"}, "data": {"train": "train.jsonl"}, "rewards": {"math": "math"}} | values
    if "trainer" in values:
        values["trainer"].setdefault("steps", 1)
    config = load_config(write_code(tmp_path / "config.yaml", json.dumps(values)))

    named = [(agent, LOOPS) for agent in config.agents.values()]
    named += [(reward, WITH_A_SERVER if reward.server else BUILTINS) for reward in config.rewards.values()]
    for entry, builtins in named:
        if ":" not in entry.use:
            inspect.signature(usercode.resolve(entry.use, builtins)).bind_partial(**entry.kwargs)
    if config.settings.trainer:
        Advantage(config.trainer)
        Loss(config.trainer)


def as_documented(key):
    """Return a key's name on the configuration page, which lists a key once even if several sections have it."""
    key = re.sub(r"^\w+\.NAME\.(?=server\.)", "", key).replace("data.eval.", "data.train.")
    return shared if (shared := key.replace("pools.NAME.", "")) in KEYS else key


def test_the_configuration_page_has_every_key_and_no_other():
    listed = {key for row in rows(ROOT / "docs/configuration.md") for key in re.findall("`(.*?)`", row[0])}
    assert {as_documented(key) for key, field in KEYS.items() if not section_in(field.annotation)} - listed == set()
    assert listed - set(map(as_documented, KEYS)) == set()


def test_the_configuration_page_has_the_real_defaults():
    fields = {as_documented(key): field for key, field in KEYS.items()}
    for names, defaults, _ in rows(ROOT / "docs/configuration.md"):
        keys, values = re.findall("`(.*?)`", names), re.findall("`(.*?)`", defaults)
        for place, field in enumerate(fields[key] for key in keys):
            assert field.is_required() == (defaults == "required"), names
            if isinstance(field.default, str | int | float):
                assert YAML(typ="safe", pure=True).load(values[place]) == field.default, names


@every_page
def test_the_keys_that_a_page_names_exist(page):
    for span in spans(page, without_columns=("verl", "TRL")):
        key = re.split("[=:]", span)[0]
        is_file = key.endswith((".py", ".json", ".jsonl", ".yaml", ".lock", ".token", ".safetensors"))
        if re.fullmatch(rf"({'|'.join(Settings.model_fields)})(\.\w+)+", key) and not is_file:
            assert re.sub(r"^(rewards|agents|scoring\.pools)\.\w+", r"\1.NAME", key).removesuffix(".NAME") in KEYS, span


# Python blocks.


def kind_of(definition):
    """Return what a function in the manual is. As for a reader, its decorator and its parameters tell."""
    parameters = [argument.arg for argument in definition.args.args]
    if any(ast.unparse(decorator).startswith("manager(") for decorator in definition.decorator_list):
        return "manager"
    if {"sample", "samples", "solution_str", "solution_strs", "completions"}.intersection(parameters):
        return "reward"
    return {"chat": "loop", "log_probs": "loss", "rewards": "advantage"}.get(next(iter(parameters), ""), "tool")


def definitions(block):
    return [node for node in ast.parse(block.text).body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]


def python_blocks():
    """Return the Python blocks, apart from the agents that test_agent_examples.py runs."""
    return [block for block in blocks("python") if not re.search(r"sys\.stdin|class Guess|with_mcp", block.text)]


def defining(*kinds):
    """Return the blocks that define a function of one of these kinds."""
    return [block for block in python_blocks() if any(kind_of(node) in kinds for node in definitions(block))]


def uses(snippet, kind, folder):
    """Write the snippet to a file. Return a config's `use` value for each function of that kind, by its name."""
    file = write_code(folder / f"{snippet.page.stem}_{snippet.line}.py", snippet.text)
    return {node.name: f"{file}:{node.name}" for node in definitions(snippet) if kind_of(node) == kind}


SAMPLES = [Sample(prompt="2+2?", response=response, ground_truth="4") for response in ("4", "It is five.")]


@pytest.mark.slow
@each(defining("reward"))
def test_rewards_score_and_prefer_the_right_answer(snippet, tmp_path):
    rewards = uses(snippet, "reward", tmp_path)
    with Client.start(rewards) as client:
        right, wrong = client.score(SAMPLES)
    assert (right.error, wrong.error, set(right.rewards)) == (None, None, set(rewards))
    assert right.reward > wrong.reward


@pytest.mark.slow
@each(defining("manager"))
def test_managers_are_found_by_their_names(snippet, tmp_path):
    file = write_code(tmp_path / "rewards.py", snippet.text + "\n\ndef one(sample):\n    return 1.0\n")
    for name in re.findall(r'@manager\("(.*?)"\)', snippet.text):
        with Client.start({"one": f"{file}:one", "exact": "exact"}, manager=name) as client:
            right, wrong = client.score(SAMPLES)
        assert (right.error, wrong.error) == (None, None)
        assert right.reward > wrong.reward


@each(defining("advantage", "loss"))
def test_advantages_and_losses_favour_the_better_sample(snippet, tmp_path):
    import torch

    for use in uses(snippet, "advantage", tmp_path).values():
        worse, better = Advantage(TrainerSettings(steps=1, advantage=use))([0.0, 1.0])
        assert better > worse
    for use in uses(snippet, "loss", tmp_path).values():
        log_probs = torch.tensor([-1.0, -2.0], requires_grad=True)
        loss = Loss(TrainerSettings(steps=1, loss=use))
        loss(log_probs, log_probs.detach(), log_probs.detach(), torch.ones(2), 1.0).sum().backward()
        assert (log_probs.grad < 0).all()


async def converse(model, agent, *replies):
    """Run one rollout in which the policy gives these replies, and return its sample."""
    async with rollouts(model, agents={"shown": agent}) as runner:
        trajectory = await runner.run(SAMPLE_META, Row(prompt="2+2?", ground_truth="4"), Script(model, *replies))
    assert trajectory.error is None
    return trajectory.sample


@each(defining("loop"))
async def test_loops_run_to_their_end(snippet, tmp_path, real_model):
    for use in uses(snippet, "loop", tmp_path).values():
        for replies in (["4"], ["5", "4"]):
            assert (await converse(real_model, use, *replies)).response in replies


@each(defining("tool"))
async def test_tools_answer_a_call(snippet, tmp_path, real_model):
    for name, use in uses(snippet, "tool", tmp_path).items():
        parameters = inspect.signature(usercode.load(use)).parameters.values()
        call = {"name": name, "arguments": {p.name: p.annotation("1") for p in parameters if p.default is p.empty}}
        agent = {"use": "tools", "kwargs": {"tools": [use]}}
        sample = await converse(real_model, agent, f"<tool_call>{json.dumps(call)}</tool_call>", "4")
        assert [(noted["name"], noted["failed"]) for noted in sample.evidence["tool_calls"]] == [(name, False)]


@pytest.mark.slow
@each([block for block in python_blocks() if not definitions(block)])
def test_programs_run(snippet, commands, tmp_path, monkeypatch):
    """The test makes the calls that verl and TRL would make. test_peers.py runs the real verl and TRL."""
    text = snippet.text
    if DOCUMENTED_URL in text:
        config = write_config(
            tmp_path, rewards={"exact": "exact"}, scoring={"workers": 1}, serve={"tokens": {"a": "b"}}
        )
        text = text.replace(DOCUMENTED_URL, ScoringServer(commands, config).url)
        monkeypatch.setenv("SCORING_TOKEN", "b")

    def grpo_trainer(model, reward_funcs, args, train_dataset):
        assert reward_funcs(prompts=["2+2?"] * 2, completions=["4", "5"], answer=["4"] * 2) == [1.0, 0.0]

    names = {"GRPOTrainer": grpo_trainer, "model": None, "args": None, "dataset": None}
    exec(text, names)
    with names.get("client") or contextlib.nullcontext():
        if for_verl := names.get("compute_score"):
            assert asyncio.run(for_verl("sums", "4", "4", {})) == {"score": 1.0, "failed": 0.0}


# Command lines.


def words_of(line):
    return shlex.split(line.removesuffix("&"), comments=True)


def lines_of(block):
    lines = block.text.replace("\\\n", " ").splitlines()
    return [Snippet(block.page, block.line + number, line) for number, line in enumerate(lines, 1)]


def command_lines():
    """Return the `rewardstream` commands of the manual's blocks, and of the files for Compose and Kubernetes."""
    lines = [line for block in blocks("sh") for line in lines_of(block) if not line.text.startswith("kubectl")]
    for file in sorted([*ROOT.glob("docker-compose*.yml"), *ROOT.glob("deploy/**/*.yaml")]):
        for number, line in enumerate(file.read_text().splitlines(), 1):
            if command := re.search(r"command: (\[rewardstream,.*\])", line):
                lines.append(Snippet(file, number, shlex.join(YAML(typ="safe", pure=True).load(command[1]))))
    return [line for line in lines if "rewardstream" in words_of(line.text)]


def find_command(words):
    """Return the command that the first words name, and the remaining words."""
    command = CLI
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        assert words[0] in command.commands, f"there is no command {words[0]}"
        command, words = command.commands[words[0]], words[1:]
    return command, words


@each(command_lines())
def test_command_lines_parse_and_their_settings_load(snippet, monkeypatch):
    words = words_of(snippet.text)
    for name, _, value in (word.partition("=") for word in words if word.startswith(ENV_PREFIX)):
        monkeypatch.setenv(name, value)
    command, arguments = find_command(words[words.index("rewardstream") + 1 :])
    given = command.make_context(command.name, arguments).params
    if path := given.get("config") or given.get("source"):
        shipped = [folder / path for folder in (ROOT, snippet.page.parent) if (folder / path).is_file()]
        assert shipped or Path(path).parts[0] not in ("examples", "recipes")
        load_config(shipped[0] if shipped else QUICKSTART / "config.yaml", given.get("overrides") or [])


@every_page
def test_commands_in_the_text_exist_with_their_flags(page):
    """A command in the text may be an outline, such as `rewardstream dead list|retry CONFIG [--id ID]`."""
    for span in (span for span in spans(page) if span.startswith("rewardstream ")):
        choices = [word.split("|") for word in span.split()[1:]]
        flags = set(re.findall(r"--[\w-]+", span)) - {"--help"}
        commands = [find_command(list(words))[0] for words in product(*choices)]
        assert flags <= {flag for command in commands for option in command.params for flag in option.opts}, span


CHEAP = re.compile(r"echo |rewardstream (init|score) ")


@pytest.mark.slow
@each([block for block in blocks("sh") if re.search("^rewardstream (init|score) ", block.text, re.MULTILINE)])
def test_cheap_commands_run(snippet, tmp_path):
    write_jsonl(tmp_path / "responses.jsonl", [{"response": "4", "ground_truth": "4"}])
    write_code(tmp_path / "rewards.py", (QUICKSTART / "rewards.py").read_text())
    (archive := tmp_path / "runs/quickstart/archive").mkdir(parents=True)
    write_jsonl(archive / "000001.jsonl", [{"response": "4", "ground_truth": "4", "archive_format": 1}])
    variables = os.environ | {"PATH": f"{Path(REWARDSTREAM).parent}{os.pathsep}{os.environ['PATH']}"}
    for line in (line.text for line in lines_of(snippet) if CHEAP.match(line.text)):
        done = subprocess.run(line, shell=True, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        if (words := words_of(line))[1] == "init":
            assert load_config(tmp_path / words[2] / "config.yaml").data.train[0].file.is_file()
        elif words[1] == "score":
            written = (tmp_path / words[words.index("--out") + 1]).read_text() if "--out" in words else done.stdout
            assert [score["reward"] > 0 for score in parse_jsonl(written)] == [True]
