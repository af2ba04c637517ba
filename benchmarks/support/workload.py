"""Samples of 256 + 1,024 tokens, and a judge's latencies. Peers' scripts import this too."""

import numpy as np
from numpy.typing import NDArray

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, RESPONSE_TOKENS = 256, 1024
JUDGED = 2048


def token_ids(count: int) -> NDArray[np.int64]:
    """Returns ids from among the commonest tokens, which have about four characters each, as in prose."""
    return np.random.RandomState(0).randint(256, 3000, (count, PROMPT_TOKENS + RESPONSE_TOKENS))


def latencies(count: int) -> list[float]:
    """Returns a log-normal latency, with a median of 200 ms and a sigma of 1."""
    return np.random.RandomState(0).lognormal(np.log(0.2), 1, count).tolist()
