"""Every key and consumer group. The braces are literal: they keep a run on one Redis Cluster slot."""

AGENTS = "agents"
TRAINER = "trainer"
DEFAULT_POOL = "default"


def pool_group(pool: str) -> str:
    return f"pool:{pool}"


class Keys:
    def __init__(self, run: str) -> None:
        self._prefix = f"rs:{{{run}}}:"
        self.prompts = self._prefix + "prompts"
        self.trajectories = self._prefix + "trajectories"
        self.scores = self._prefix + "scores"
        self.dead = self._prefix + "dead"
        self.progress = self._prefix + "progress"
        self.state = self._prefix + "state"
        self.lease = self._prefix + "lease"

    @staticmethod
    def parts(stream: str) -> str:
        """The hash that says which results of a stream's half-done entries have been published."""
        return f"{stream}:parts"

    def reply(self, client: str) -> str:
        return f"{self._prefix}reply:{client}"

    def contents(self) -> list[str]:
        """What starting afresh deletes. The lease is its holder's, and reply streams expire."""
        streams = [self.prompts, self.trajectories, self.scores, self.dead, self.progress]
        return [*streams, self.parts(self.prompts), self.state]

    def training_groups(self) -> list[tuple[str, str]]:
        """Each stream and group of a run that trains. All must exist before the first prompt is trimmed."""
        return [
            (self.prompts, AGENTS),
            (self.trajectories, pool_group(DEFAULT_POOL)),
            (self.trajectories, TRAINER),
            (self.scores, TRAINER),
        ]
