"""Secrets are removed from a stored config, and the other settings stay readable."""

import json

import pytest

from infra.settings.redaction import without_secrets


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ({"weights_url": "s3://name:hun/ter@2@bucket/run"}, {"weights_url": "s3://***@bucket/run"}),
        (
            {"weights_url": "simplecache::az://box/run?sv=1&sig=hunter2"},
            {"weights_url": "simplecache::az://box/run?***"},
        ),
        ({"kwargs": {"cache": "rediss://cache.test:6380/1"}}, {"kwargs": {"cache": "***"}}),
        ({"kwargs": {"client": {"apiKey": "hunter2", "n": 2}}}, {"kwargs": {"client": {"apiKey": "***", "n": 2}}}),
        ({"loss_kwargs": {"password": 1234}}, {"loss_kwargs": {"password": "***"}}),
        ({"kwargs": {"headers": {"X-Team": "hunter2"}}}, {"kwargs": {"headers": "***"}}),
        ({"kwargs": {"env": {"HF_TOKEN": "hunter2"}}}, {"kwargs": {"env": {"HF_TOKEN": "***"}}}),
        ({"kwargs": {"openai": "sk-proj-0123456789abcdef"}}, {"kwargs": {"openai": "***"}}),
        ({"kwargs": {"login": "me/from-the-shell"}}, {"kwargs": {"login": "me/***"}}),
        (["--api-key", "hunter2", "hunter3", "--seed", "1"], ["--api-key", "***", "***", "--seed", "1"]),
        (["env", "MY_SECRET=two words", "--hf-token=hunter2", "a"], ["env", "MY_SECRET=***", "--hf-token=***", "a"]),
        (["-H", "Authorization: Bearer hunter2"], ["-H", "Authorization: ***"]),
        ("python agent.py --n 2 --token 'two words' --fast", "python agent.py --n 2 --token *** --fast"),
        ('--extra {"api_key": "hunter2", "n": 2}', '--extra {"api_key": ***, "n": 2}'),
    ],
)
def test_a_secret_is_hidden_wherever_it_stands(given, stored, monkeypatch):
    monkeypatch.setenv("TEAM_API_KEY", "from-the-shell")
    assert without_secrets(given) == stored


def test_other_settings_stay_and_become_json():
    kwargs = {"max_tokens": 5, "tokenizer": "a/b", "api_key_env": "KEY", "use_token": True, "compass": "north"}
    values = {
        "rewards": {"key": {"kwargs": kwargs}},
        "args": ["--max-num-batched-tokens", "8"],
        "urls": ["http://a/v1"],
    }
    assert without_secrets(values) == values
    assert json.dumps(without_secrets({"kwargs": {1: float("inf")}}), allow_nan=False) == '{"kwargs": {"1": "inf"}}'
