"""The manual's agents that need more than a loop's two lines of config: a program, a game and an MCP server."""

import json
import sys

import pytest
from ruamel.yaml import YAML

from infra.messages.types import Row
from infra.settings.load import load_config
from reward_workers.builtins.environment import environment
from tests.support.agents import SAMPLE_META, Script, rollouts
from tests.support.files import write_code, write_project
from tests.support.pages import blocks


def block_with(language, text):
    return next(block.text for block in blocks(language) if text in block.text)


async def roll_out(model, folder, agents, *policies, prompt="2+2?"):
    config = load_config(write_project(folder, model, agents=agents, rollout={}))
    async with rollouts(model, config=config) as runner:
        done = [await runner.run(SAMPLE_META, Row(prompt=prompt, ground_truth="4"), policy) for policy in policies]
    assert [trajectory.error for trajectory in done] == [None] * len(done)
    return [trajectory.sample for trajectory in done]


@pytest.mark.slow
@pytest.mark.parametrize("prompt", ["2+2?", [{"role": "user", "content": "2+2?"}]], ids=["text", "chat"])
async def test_the_program_reports_its_reward(real_model, tmp_path, prompt):
    write_code(tmp_path / "my_agent.py", block_with("python", "json.load(sys.stdin)"))
    agents = YAML(typ="safe").load(block_with("yaml", "my_agent.py"))["agents"]
    agents["mine"]["kwargs"]["run"][0] = sys.executable
    policies = Script(real_model, "4"), Script(real_model, "5")
    samples = await roll_out(real_model, tmp_path, agents, *policies, prompt=prompt)
    assert [environment(sample).values for sample in samples] == [[1], [0]]


async def test_the_game_is_won_by_trying_each_number(real_model, tmp_path):
    write_code(tmp_path / "game.py", block_with("python", "class Guess"))
    agents = YAML(typ="safe").load(block_with("yaml", "game.py:Guess"))["agents"]
    [sample] = await roll_out(real_model, tmp_path, agents, Script(real_model, *"123456789"))
    assert sample.turn_rewards == [-0.1] * (int(sample.response) - 1) + [1]


@pytest.mark.slow
async def test_the_tools_of_a_real_mcp_server_are_offered_and_called(real_model, tmp_path):
    code = '''
        from mcp.server import MCPServer

        server = MCPServer("greetings")

        @server.tool()
        def greet(name: str) -> str:
            """Greet a person."""
            return f"Hello, {name}."

        server.run()
    '''
    server = [sys.executable, str(write_code(tmp_path / "server.py", code))]
    write_code(tmp_path / "mcp_loop.py", block_with("python", "with_mcp"))
    policy = Script(
        real_model, f"<tool_call>{json.dumps({'name': 'greet', 'arguments': {'name': 'you'}})}</tool_call>", "4"
    )
    agents = {"mcp": {"use": "mcp_loop.py:with_mcp", "kwargs": {"server": server}}}
    [sample] = await roll_out(real_model, tmp_path, agents, policy)
    assert "Greet a person." in policy.prompts[0]
    assert sample.evidence["tool_calls"] == [{"name": "greet", "result": "Hello, you.", "failed": False}]
