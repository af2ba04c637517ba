"""A bare Redis streams loop: read 64 entries, decode them, call the reward, publish and acknowledge in one script.

It has no isolation, no leases and no checks. With the argument `tokens`, it decodes the token arrays too.
"""

import contextlib
import sys
from typing import Any

import msgpack
import numpy as np
import redis

from benchmarks.support.rewards import compute_score

STREAM, SCORES = "rs:{bench}:trajectories", "rs:{bench}:scores"
FINISH = """
for i = 1, #ARGV, 3 do
  redis.call('XADD', KEYS[2], '*', 'id', ARGV[i + 1], 'status', 'scored', 'reward', ARGV[i + 2])
  redis.call('XACK', KEYS[1], 'floor', ARGV[i])
end
local oldest = redis.call('XPENDING', KEYS[1], 'floor', '-', '+', 1)[1]
redis.call('XTRIM', KEYS[1], 'MINID', '~', oldest and oldest[1] or ARGV[#ARGV - 2])
"""


def score(fields: dict[bytes, bytes], with_tokens: bool) -> float:
    sample = msgpack.unpackb(fields[b"body"])["sample"]
    if with_tokens:
        arrays, kinds = msgpack.unpackb(fields[b"tokens"]), {"ids": "<i4", "mask": "?", "log_probs": "<f4"}
        sample |= {name: np.frombuffer(arrays[name], kind).tolist() for name, kind in kinds.items()}
    try:
        compute_score(sample["data_source"], sample["response"], sample["ground_truth"], sample["extra"]).send(None)
    except StopIteration as returned:
        return float(returned.value)
    raise ValueError("the floor runs only rewards that do not wait")


def serve(url: str, with_tokens: bool) -> None:
    client: Any = redis.Redis.from_url(url, protocol=2)
    finish, name = client.register_script(FINISH), str(client.client_id())
    client.xgroup_createconsumer(STREAM, "floor", name)
    while True:
        for _, batch in client.xreadgroup("floor", name, {STREAM: ">"}, count=64, block=1000):
            results = ((entry_id, fields[b"id"], score(fields, with_tokens)) for entry_id, fields in batch)
            finish([STREAM, SCORES], [item for result in results for item in result])


if __name__ == "__main__":
    with contextlib.suppress(redis.ConnectionError):
        serve(sys.argv[1], "tokens" in sys.argv)
