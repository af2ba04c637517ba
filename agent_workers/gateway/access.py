"""A rollout's API keys, which end with the rollout."""

from contextvars import Context, copy_context

from agent_workers.formatting.chat_format import ChatFormat
from agent_workers.gateway.endpoint import KeyTerms, RolloutEndpoint
from agent_workers.gateway.server import Gateway
from agent_workers.gateway.types import ChatMessage
from agent_workers.recording.rollout_state import RolloutState


class GatewayAccess:
    """One rollout's access to the gateway."""

    def __init__(self, gateway: Gateway, state: RolloutState, form: ChatFormat) -> None:
        self.base_url = gateway.base_url
        self._gateway = gateway
        self._state = state
        self._format = form
        self._task_context = Context()
        self._endpoints: dict[str, RolloutEndpoint] = {}
        self._is_closed = False

    @property
    def backend_errors(self) -> list[Exception]:
        return [error for endpoint in self._endpoints.values() for error in endpoint.backend_errors.values()]

    @property
    def replies(self) -> list[ChatMessage]:
        return [reply for endpoint in self._endpoints.values() for reply in endpoint.replies]

    def adopt_task(self) -> None:
        """Have the replies count as those of the calling task, which is the agent loop's."""
        self._task_context = copy_context()

    def issue_key(self, seed: str | None, *, is_trained: bool, only_model: str | None) -> str:
        """Return a new API key. `KeyTerms` describes the arguments."""
        if self._is_closed:
            raise RuntimeError("the rollout has ended, so it gets no API key")
        terms = KeyTerms(seed=seed, is_trained=is_trained, only_model=only_model)
        endpoint = RolloutEndpoint(self._state, self._format, terms, self._task_context)
        key = self._gateway.issue_key(endpoint)
        self._endpoints[key] = endpoint
        return key

    def close(self) -> None:
        self._is_closed = True
        for key, endpoint in self._endpoints.items():
            self._gateway.revoke_key(key)
            endpoint.close()
