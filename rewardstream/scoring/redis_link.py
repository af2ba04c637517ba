"""A client's link to reward workers through Redis, which it either connects to or starts."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from infra.messages.sample import Sample
from infra.messages.values import pack
from infra.settings.config import Config
from infra.terminal import printable
from producers.clients.submit import Submitter
from producers.data.samples import check_sample
from rewardstream.configs import config_of, with_plain_kwargs
from rewardstream.scoring.link import ScoreAll
from rewardstream.scoring.score import Score
from rewardstream.scoring.session import with_scoring

log = logging.getLogger(__name__)

_Numbered = list[tuple[int, Sample]]


class RedisLink:
    """A `ScoringLink` that puts samples straight on a run's streams."""

    def __init__(self, config: Config, patience: float, chosen: tuple[str, ...] = ()) -> None:
        self.can_reconnect = bool(config.redis.url)
        self._config, self._patience, self._chosen = config, patience, chosen

    @classmethod
    def to_own_workers(cls, rewards: Mapping[str, Any], scoring: Mapping[str, Any], patience: float) -> Self:
        config = with_plain_kwargs(config_of({"rewards": rewards, "scoring": scoring}))
        config.require("rewards")
        return cls(config, patience)

    @classmethod
    def to_running_workers(cls, url: str, run: str, patience: float, chosen: tuple[str, ...]) -> Self:
        return cls(config_of({"run": run, "redis": {"url": url}}), patience, chosen)

    def can_send(self, value: Any) -> bool:
        try:
            return bool(pack(value))
        except TypeError:
            return False

    def prepare(self, samples: Sequence[Sample]) -> _Numbered:
        for index, sample in enumerate(samples):
            check_sample(f"sample {index}", sample)
        return list(enumerate(samples))

    async def serve(self, on_ready: Callable[[ScoreAll[_Numbered]], None]) -> None:
        async def stay_open(submitter: Submitter) -> None:
            async def score_all(samples: _Numbered) -> list[Score]:
                scores = submitter.score(samples, chosen=self._chosen)
                return [Score(**score.report()) async for _, score in scores]

            on_ready(score_all)
            await asyncio.Future()

        await with_scoring(self._config, stay_open, _log_line, patience=self._patience)


def _log_line(line: str) -> None:
    log.warning("%s", printable(line))
