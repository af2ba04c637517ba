"""Tries a config's data, agents, servers and rewards on a few rows, with made-up responses in place of the policy's."""

import asyncio
from collections.abc import Sequence

from infra.errors import INTERRUPTED, RunError
from infra.messages.sample import Sample
from infra.messages.types import Row, ScoreMessage
from infra.settings.config import Config
from infra.settings.schema import RedisSettings, RewardSettings
from infra.tasks import race, run_blocking
from infra.terminal import printable
from infra.weights.remote.address import StoreAddress
from infra.weights.store import check_weight_store
from producers.clients.submit import Submitter
from rewardstream.check.dry_run import check_policy_servers, describe_replies, dry_run_agents, made_up_tokens
from rewardstream.check.sources import describe_sources, rows_to_try
from rewardstream.configs import for_scoring_only
from rewardstream.launcher.console import show
from rewardstream.launcher.producer import make_producer
from rewardstream.launcher.redis_server import connected
from rewardstream.scoring.session import with_scoring

_PATIENCE_SECONDS = 5.0
_WRONG_RESPONSE = "I do not know."


async def check_config(config: Config, stop: asyncio.Event, *, debug: bool) -> int:
    """Print what each part of the config does, and return the command's exit status."""
    checking = asyncio.ensure_future(_check(config, debug=debug))
    await race(checking, stop.wait())
    return INTERRUPTED if stop.is_set() else checking.result()


async def _check(config: Config, *, debug: bool) -> int:
    config.require("rewards")
    print(f"config: {config.mode}")
    if config.redis.url:
        async with connected(config, None, show) as (broker, _):
            print(f"redis: {broker.address} answers")
    if config.settings.trainer and (url := config.trainer.weights_url):
        if outage := await check_weight_store(config.trainer, for_writing=True):
            raise RunError(f"trainer.weights_url: {outage}")
        print(printable(f"weights: {StoreAddress.parse(url.get_secret_value())} can be written and read"))
    rows = await _rows_to_try(config)
    if config.settings.model:
        await run_blocking(_check_attention, config)
        await run_blocking(describe_replies, config)
    made_up = [(row, response) for row in rows for response in (_right_response(row), _WRONG_RESPONSE)]
    if config.settings.agents:
        samples = await dry_run_agents(config, made_up)
    else:
        samples = [_sample(row, response) for row, response in made_up]
    await check_policy_servers(config)
    scores = await _score(config, samples, debug=debug)

    if failed := [score for score in scores if score.status == "failed"]:
        show(f"{failed[0].traceback or ''}{len(failed)} of {len(scores)} made-up responses could not be scored.")
        return 1
    expected = [name for name, reward in config.rewards.items() if not _is_switched_off(reward, config)]
    if unused := [name for name in expected if all(score.rewards.get(name) is None for score in scores)]:
        sources = sorted({str(sample.data_source) for sample in samples})
        show(
            f"The reward {unused[0]!r} applied to no row. Check its `return` and its data_sources. "
            f"The rows' data sources are {sources}."
        )
        return 1
    return 0


def _check_attention(config: Config) -> None:
    from infra.models.forward.attention import check_attention_of  # This imports transformers, which takes seconds.

    check_attention_of(config)


async def _rows_to_try(config: Config) -> list[Row]:
    """Check all the data, and return a few rows of it.

    For a config without data, return a made-up row for each data source that a reward names.
    """
    if not config.settings.data:
        sources = {source for reward in config.rewards.values() for source in reward.data_sources}
        return [Row(prompt="What is 2 + 2?", ground_truth="4", data_source=source) for source in sources or [None]]
    producer = await run_blocking(make_producer, config)
    print(f"data: {len(producer.train)} prompts to train on, and {len(producer.held_out)} to evaluate on")
    for line in describe_sources(producer, config):
        print(printable(line))
    if problem := producer.unrewarded.describe():
        raise RunError(problem)
    return rows_to_try(producer)


def _is_switched_off(reward: RewardSettings, config: Config) -> bool:
    """Return whether the reward is only for sources whose weight is 0."""
    sources = config.data.train if config.settings.data else []
    switched_off = {source.data_source for source in sources if source.weight == 0}
    return bool(reward.data_sources) and switched_off.issuperset(reward.data_sources)


async def _score(config: Config, samples: Sequence[Sample], *, debug: bool) -> list[ScoreMessage]:
    """Score the samples, and print a line for each."""
    scores = []
    is_mixed = len({sample.data_source for sample in samples}) > 1

    async def score_all(submitter: Submitter) -> None:
        submitter.tokens_of = made_up_tokens
        async for sample, score in submitter.score((sample, sample) for sample in samples):
            scores.append(score)
            values = ", ".join(
                f"{name} {'-' if value is None else format(value, 'g')}" for name, value in score.rewards.items()
            )
            origin = f" (on {sample.data_source:.80})" if is_mixed and sample.data_source else ""
            print(printable(f"{score.status}: {sample.response!r:.50}: {score.error or values}{origin}"))

    await with_scoring(_trial_config(config), score_all, show, patience=_PATIENCE_SECONDS, debug=debug)
    return scores


def _trial_config(config: Config) -> Config:
    """Return a config with a Redis of its own, so that no run is disturbed, and one worker for every pool.

    Shadow pools become ordinary pools, so that their rewards are tried too.
    """
    pools = {
        name: pool.model_copy(update={"shadow": False, "workers": 1}) for name, pool in config.scoring.pools.items()
    }
    scoring = config.scoring.model_copy(update={"pools": pools, "workers": 1})
    return for_scoring_only(config.changed(redis=RedisSettings(), scoring=scoring))


def _right_response(row: Row) -> str:
    return "Yes." if row.ground_truth is None else str(row.ground_truth)


def _sample(row: Row, response: str) -> Sample:
    """Return a sample with every field that a run would fill in. Its token ids are made up."""
    ids = list(range(len(response.split()) + 1))
    return Sample(
        prompt=row.prompt,
        response=response,
        ground_truth=row.ground_truth,
        data_source=row.data_source,
        extra={"completion_ids": ids, **row.extra},
        token_count=len(ids),
        reply_lengths=[len(ids)],
        stop_reason="end",
        step=1,
    )
