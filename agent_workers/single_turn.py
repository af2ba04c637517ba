"""The single-turn loop: one response to one prompt."""

import hashlib
from collections.abc import Iterator, Sequence

from agent_workers.generation import Completion, Request
from agent_workers.transformers_backend import TransformersBackend
from infra.messages.sample import Sample, with_response
from infra.messages.tokens import Tokens
from infra.messages.types import Row, Ticket, Trajectory
from infra.models.chat import PromptEncoder
from infra.settings.schema import RolloutSettings


class SingleTurn:
    def __init__(
        self, backend: TransformersBackend, encoder: PromptEncoder, rollout: RolloutSettings, seed: int
    ) -> None:
        self._backend, self._encoder, self._rollout, self._seed = backend, encoder, rollout, seed

    def run(self, wanted: Sequence[tuple[Ticket, Row]]) -> Iterator[list[tuple[int, Trajectory]]]:
        """Yield a trajectory for each ticket as it ends, with its index in `wanted`."""
        prompts: dict[str, tuple[int, ...]] = {}
        requests: list[tuple[int, Request]] = []
        for index, (ticket, row) in enumerate(wanted):
            try:
                prompts[ticket.group] = prompts.get(ticket.group) or self._encode(row)
            except Exception as error:  # a chat template may raise anything
                yield [(index, Trajectory.failed(ticket, f"the prompt cannot be used: {error}"))]
            else:
                requests.append((index, Request(prompts[ticket.group], self._seed_of(ticket))))
        for start in range(0, len(requests), self._rollout.batch_size):
            chunk = requests[start : start + self._rollout.batch_size]
            indices, batch = [index for index, _ in chunk], [request for _, request in chunk]
            for ended in self._backend.generate(batch):
                yield [(indices[i], self._trajectory(*wanted[indices[i]], batch[i], done)) for i, done in ended]

    def _encode(self, row: Row) -> tuple[int, ...]:
        [ids] = self._encoder.encode([row.prompt])
        if self._encoder.context and len(ids) + self._rollout.max_new_tokens > self._encoder.context:
            raise ValueError(f"its {len(ids)} tokens leave no room for the response in the model's context")
        return tuple(ids)

    def _seed_of(self, ticket: Ticket) -> int | None:
        if ticket.kind == "eval":
            return None
        return int.from_bytes(hashlib.sha256(f"{self._seed}/{ticket.id}".encode()).digest()[:8])

    def _trajectory(self, ticket: Ticket, row: Row, request: Request, completion: Completion) -> Trajectory:
        sample = Sample(
            prompt=row.prompt,
            response=completion.text,
            messages=with_response(self._encoder.chat(row.prompt), completion.text),
            ground_truth=row.ground_truth,
            data_source=row.data_source,
            extra=row.extra,
            token_count=len(completion.ids),
            stop_reason=completion.stop_reason,
            step=ticket.step,
        )
        tokens = Tokens.single_turn(request.prompt, completion.ids, completion.log_probs)
        return Trajectory(ticket=ticket, sample=sample, tokens=tokens.pack())
