"""What `check` says of the policy's servers."""

import pytest

from infra.errors import RunError
from infra.settings.load import load_config
from rewardstream.check.dry_run import check_policy_servers
from tests.support.files import write_code
from tests.support.vllm import FakeVllm


@pytest.mark.parametrize(
    ("route", "status", "advice"),
    [
        ("/v1/models", 404, "Is the URL that of a vLLM server"),
        ("/v1/models", 401, "Check rollout.api_key_env"),
        ("/weight_info", 404, "It needs VLLM_SERVER_DEV_MODE=1"),
    ],
)
async def test_the_advice_fits_the_route_that_was_refused(route, status, advice, tmp_path):
    async with FakeVllm() as server:
        text = f"model: {{name: policy}}\nrollout: {{backend: vllm, urls: ['{server.url}']}}"
        config = load_config(write_code(tmp_path / "config.yaml", text))
        await check_policy_servers(config)
        server.statuses[route] = status
        with pytest.raises(RunError, match=f"{route} answered {status}.*{advice}"):
            await check_policy_servers(config)
