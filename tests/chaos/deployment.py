"""The system that the fault run injects its faults into."""

import asyncio
import contextlib
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import psutil

from infra.streams.broker import Broker
from producers.clients.submit import Submitter
from rewardstream import Sample
from tests.chaos.ledger import Ledger
from tests.chaos.rewards import large_values
from tests.chaos.servers import ReplicatedRedis
from tests.support.endpoint import Endpoint
from tests.support.files import read_jsonl, write_jsonl, write_project
from tests.support.parts import program
from tests.support.processes import Commands, wait_for

LEASE = 2.0
GROUPS = 4
GROUP_SIZE = 4
MAX_STALENESS = 6
AGENTS = ("marked", "gateway", "marked", "gateway", "marked", "gateway", "program")
"""The agents of the rows, in turn."""
ROLES = {
    "producer": ["producer"],
    "agent worker": ["agent-worker"],
    "trainer": ["trainer"],
    **{f"{pool} {n}": ["reward-worker", "--pool", pool] for pool in ("rules", "groups") for n in (1, 2)},
}


class Deployment(contextlib.ExitStack):
    """A training run as processes, and a client whose samples the same reward workers score."""

    def __init__(self, folder, model):
        super().__init__()
        self.folder = folder
        self.ledger = Ledger()
        self.processes = {}
        self.overrides = []
        self.sent = 0
        self._model = model
        self._calls = []

    def start(self):
        redis_commands = self.enter_context(Commands(self.folder, program("redis-server")))
        self.servers = ReplicatedRedis(self.folder, redis_commands)
        self.callback(self.servers.close)
        self._write_project(self.enter_context(Endpoint(self.ledger.judge)).url)
        self.commands = self.enter_context(Commands(self.folder))
        self.start_role("trainer")
        wait_for((self.folder / "out/run.json").exists)
        self.disk = self._small_disk()
        (self.folder / "out/checkpoints").symlink_to(self.disk)
        for role in ROLES.keys() - {"trainer"}:
            self.start_role(role)
        self._start_client()

    def start_role(self, role):
        arguments = *ROLES[role], "config.yaml", *self.overrides
        self.processes[role] = self.commands.start(*arguments, env={"OMP_NUM_THREADS": "1"})

    def steps(self):
        path = self.folder / "out/metrics.jsonl"
        return path.read_bytes().count(b'"time/step"') if path.exists() else 0

    def send(self, count):
        """Have the client submit `count` new samples. The ledger checks their scores when they arrive."""
        samples = [
            Sample(
                prompt=f"{n // GROUP_SIZE}?",
                response="a" * (n % 5),
                evidence={"made": f"client-{n}"},
                data_source="judged" if n % 50 == 0 else "plain",
            )
            for n in range(self.sent, self.sent + count)
        ]
        self.sent += count
        self._calls.append(asyncio.run_coroutine_threadsafe(self._score(samples), self._loop))

    def settle(self):
        """Wait until the system has recovered by itself: every sample has a score, and new rollouts were trained on."""
        wanted = self.steps() + 4
        self.wait_for(lambda: self.steps() >= wanted and all(call.done() for call in self._calls))
        while self._calls:
            self._calls.pop().result()

    def wait_for(self, condition, may_end=()):
        """Wait for `condition`, and fail if a role that is not in `may_end` ends meanwhile."""

        def holds():
            for role, process in self.processes.items():
                assert role in may_end or process.poll() is None, f"the {role} has ended: {process.log.read_text()}"
            time.sleep(0.05)
            return condition()

        wait_for(holds, 180)

    def finish(self):
        """Lower `trainer.steps`, and let the run come to its end. Return the number of steps."""
        for process in self.processes.values():
            process.send_signal(signal.SIGTERM)
        assert [process.wait(60) for process in self.processes.values()] == [0] * len(ROLES)
        self.overrides = [f"trainer.steps={(steps := self.steps() + 4)}"]
        for role in ROLES:
            self.start_role(role)
        for process in self.processes.values():
            assert process.wait(180) == 0, process.log.read_text()
        wait_for(lambda: not self.commands.living())
        return steps

    def _write_project(self, judge_url):
        judge = {"use": "judge", "weight": 0.1, "timeout": 6, "data_sources": "judged"}
        judge |= {"kwargs": {"template": "{made} {response}"}, "server": {"model": "m", "urls": [judge_url]}}
        rewards = {
            "own": {"use": "rewards.py:own", "pool": "rules"},
            "judge": {**judge, "pool": "rules"},
            "peers": {"use": "rewards.py:peers", "pool": "groups"},
        }
        trainer = {"steps": 10**6, "groups_per_step": GROUPS, "learning_rate": 0.01, "max_failed": 1}
        trainer |= {"lookahead": 2, "max_staleness": MAX_STALENESS, "max_dropped": 1}
        write_project(
            self.folder,
            self._model,
            redis={"url": self.servers.url, "lease": LEASE},
            data={"train": "train.jsonl", "eval": "eval.jsonl", "shuffle": False},
            agents={
                "marked": "rewards.py:marked",
                "gateway": "rewards.py:through_the_gateway",
                "program": {"use": "command", "kwargs": {"run": [sys.executable, "-I", "-S", "agent_program.py"]}},
            },
            rollout={"group_size": GROUP_SIZE, "max_new_tokens": 4, "agent": "marked"},
            rewards=rewards,
            trainer=trainer | {"checkpoint_every": 4, "eval_every": 10},
        )
        for name in ("rewards.py", "agent_program.py"):
            shutil.copy(Path(__file__).with_name(name), self.folder)
        rows = ({"prompt": f"{n}?", "row": n, "data_source": "judged" if n % 2 else "plain"} for n in range(12_000))
        rows = (row | {"agent_name": AGENTS[row["row"] % len(AGENTS)]} for row in rows)
        for name, own in {"train.jsonl": rows, "eval.jsonl": read_jsonl(self.folder / "eval.jsonl")}.items():
            write_jsonl(self.folder / name, (row | large_values(row["row"]) for row in own))

    def _small_disk(self):
        """Mount a file system of 8 MB without privileges. Return its path, which leads through the mounting process."""
        (point := self.folder / "disk").mkdir()
        mount = "--dev-bind", "/", "/", "--size", 8 * 2**20, "--tmpfs", point, "--die-with-parent", "sleep", "inf"
        holder = psutil.Process(self.enter_context(Commands(self.folder, program("bwrap"))).start(*mount).pid)
        [inside] = wait_for(lambda: [child for child in holder.children() if child.name() == "sleep"])
        return Path(f"/proc/{inside.pid}/root{point}")

    def _start_client(self):
        replies = self.ledger.replies

        class RecordingBroker(Broker):
            """A broker that tells the ledger of every score that it reads."""

            async def read_after(self, *arguments):
                for entry_id, fields in (entries := await super().read_after(*arguments)):
                    replies[fields[b"id"], fields[b"pool"], fields.get(b"round")].add(entry_id)
                return entries

        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._submitter = Submitter(RecordingBroker(self.servers.url, "tiny", LEASE), patience=600)
        serving = asyncio.run_coroutine_threadsafe(self._submitter.serve(), self._loop)
        serving.add_done_callback(lambda ended: ended.cancelled() or self._calls.append(ended))
        self.callback(serving.cancel)

    async def _score(self, samples):
        names = ("response", "evidence", "data_source")
        rows = [
            {name: getattr(sample, name) for name in names} | {"score": score.report()}
            async for sample, score in self._submitter.score((sample, sample) for sample in samples)
        ]
        assert [row["evidence"] for row in rows] == [sample.evidence for sample in samples]
        for start in range(0, len(rows), GROUP_SIZE):
            self.ledger.check_group(rows[start : start + GROUP_SIZE])
