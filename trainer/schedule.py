"""When prompts are admitted, and when the policy is evaluated."""

from infra.settings.schema import TrainerSettings


def admit_until(version: int, settings: TrainerSettings) -> int:
    """Prompt n is trained on from version n // B, so it may start once version n // B - max_staleness is out."""
    return min(version + settings.max_staleness + 1, settings.steps) * settings.groups_per_step


def is_evaluated(step: int, settings: TrainerSettings) -> bool:
    return step == 0 or step >= settings.steps or (settings.eval_every is not None and step % settings.eval_every == 0)
