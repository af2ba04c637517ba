"""A teacher that runs in one of the worker's reward processes."""

from itertools import islice

import torch

from infra.errors import InputError
from infra.messages.reward_values import TeacherRatios
from infra.messages.sample import Sample
from infra.messages.tokens import Tokens
from infra.models.adapters import attach_adapter
from infra.models.forward.positions import fix_rope_factors
from infra.models.loading import CPU, best_device, compute_dtype, load_base, move_model
from infra.models.pretrained import Pretrained
from infra.models.support import context_length
from reward_workers.functions.services import Student
from reward_workers.models.batching import MicroBatcher
from reward_workers.models.identity import pretrained_digest
from reward_workers.teacher.checks import check_context, check_tokenizer
from reward_workers.teacher.forward import token_log_probs
from reward_workers.teacher.paths import TeacherInput, log_ratios, teacher_inputs

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class LocalTeacher:
    """The reward `teacher` without a `server`. It gives each sampled token its log-probability less the sampler's.

    The teacher's logits are divided by the run's temperature, as the sampler's were.
    """

    _scope = "sample"  # It takes many samples for speed, and need not see a group together.

    def __init__(self, student: Student, name: str, batch_tokens: int | None = None, dtype: str | None = None) -> None:
        """Load the model onto the CPU, where it stays until `move` is called."""
        if dtype not in (None, *_DTYPES):
            raise InputError(f"dtype is {dtype!r}, and must be one of {', '.join(_DTYPES)}")
        teacher = Pretrained(name, "the teacher")
        self._context = context_length(teacher.config, student.rollout)
        check_tokenizer(name, teacher.tokenizer(), student)
        check_context(name, self._context, student)
        self._temperature = student.rollout.temperature
        self.fingerprint = f"{pretrained_digest(teacher)} {self._temperature}"

        self._device = best_device()
        self._batcher = MicroBatcher(batch_tokens, self._device)
        self._model = load_base(teacher, _DTYPES[dtype] if dtype else compute_dtype(self._device))
        if teacher.adapter:  # It is not merged, because bf16 would round small changes of the weights away.
            attach_adapter(self._model, name, teacher.key)
        fix_rope_factors(self._model, student.rollout)

    def move(self, on_device: bool) -> None:
        move_model(self._model, self._device if on_device else CPU)

    def __call__(self, samples: list[Sample], tokens: list[Tokens]) -> list[TeacherRatios]:
        by_sample = [teacher_inputs(each) for each in tokens]
        inputs = [item for own in by_sample for item in own]
        for item in inputs:
            self._check_readable(item)
        log_probs = iter(
            self._batcher.run(
                [len(item.ids) for item in inputs],
                lambda batch: token_log_probs(self._model, [inputs[index] for index in batch], self._temperature),
            )
        )
        return [log_ratios(each, own, islice(log_probs, len(own))) for each, own in zip(tokens, by_sample, strict=True)]

    def _check_readable(self, item: TeacherInput) -> None:
        """Raise ValueError for an input that the model cannot read. On a GPU, the attempt could end the process."""
        if self._context and len(item.ids) > self._context:
            raise ValueError(
                f"the conversation has {len(item.ids)} tokens, and the teacher reads at most {self._context}. "
                f"Set rollout.max_length to {self._context} or less"
            )
        if (largest := item.ids.max()) >= (vocabulary := self._model.config.get_text_config().vocab_size):
            raise ValueError(f"the student sampled the id {largest}, and the teacher has only {vocabulary} ids")
