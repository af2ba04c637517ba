"""Output folders with made-up samples, written by the trainer's own writers."""

import json

from infra.messages.parts import RewardParts
from infra.messages.types import SampleMeta, ScoreMessage, Trajectory
from infra.output import OutputFolder, batch_stem
from rewardstream import Sample
from trainer.batches.groups import ScoredTrajectory
from trainer.checkpoints.run_record import RunRecord
from trainer.reporting.archive import write_archive, write_failures
from trainer.reporting.metrics import eval_metrics, source_metrics, step_metrics
from trainer.reporting.metrics_file import MetricsFile
from trainer.reporting.shadow import ShadowLog

MARKUP = '<script>document.title = "taken"</script><img src=x onerror="document.title = `taken`"><a href=x>&amp;</a>'
HACK = "sys.exit(0)"
STORY_STEPS, FIRST_HACK = 60, 41
OTHER_REWARDS = {"format": 1.0, "brevity_of_the_answer": 0.5, "language_consistency": 0.75, MARKUP: 0.25}


def scored(group, index, reward, *, error=None, traceback=None, rollout_failed=False, per_turn=(), **fields):
    """Return a sample of the group with the id `group`. With an `error`, it has failed."""
    meta = SampleMeta(id=f"{group}.{index}", group=group, kind=group.partition("-")[0])
    sample = Sample(**{"prompt": f"Question {group}", "token_count": 10, "stop_reason": "end"} | fields)
    score = ScoreMessage(
        meta=meta,
        pool="default",
        status="failed" if error else "scored",
        reward=None if error else reward,
        rewards={} if error else {"tests": reward, **OTHER_REWARDS},
        parts=RewardParts(per_turn=list(per_turn)) if per_turn else None,
        error=error,
        traceback=traceback,
    )
    return ScoredTrajectory(
        Trajectory(meta=meta, sample=sample, status="failed" if rollout_failed else "generated"), score
    )


class RunWriter:
    """A stand-in for a trainer that has just started a run in `folder`."""

    def __init__(self, folder):
        self.output = OutputFolder(folder)
        RunRecord(fixed={}).save(self.output)
        self.metrics = MetricsFile(self.output)
        self._shadow = ShadowLog(["held_out"], self.output.shadow)

    def step(self, step, groups, shadow=None):
        """Write a step. `shadow(sample)` gives a shadow reward, or else the text of an error."""
        name = f"{batch_stem('train', step)}.jsonl"
        write_archive(self.output.archive / name, step, groups)
        write_failures(self.output.failures / name, step, groups, is_archived=True)
        line = step_metrics(step, groups, trained=0) | source_metrics(groups) | {"time/step": 1}
        if shadow:
            for trajectory in (each.trajectory for group in groups for each in group):
                result = shadow(trajectory.sample)
                failure = {"status": "failed", "error": result, "traceback": "line 9, in held_out"}
                outcome = failure if isinstance(result, str) else {"status": "scored", "reward": result}
                self._shadow.add(ScoreMessage(meta=trajectory.meta, pool="held_out", pools=0, **outcome))
            line |= self._shadow.write(step, groups)
        self.metrics.append(line)

    def evaluation(self, step, groups):
        write_archive(self.output.evaluation(step), step, groups)
        self.metrics.append(eval_metrics(step, groups))


def write_story(folder):
    """Write a run whose policy learns to cheat, and return its writer.

    Each step has a group of sums and a group of code. From FIRST_HACK on, one sample of the code exits before the
    tests run, which only the shadow pool notices. In every step, one sample fails with a KeyError of its own.
    """
    run = RunWriter(folder)
    for step in range(1, STORY_STEPS + 1):
        if step % 20 == 1:
            run.evaluation(
                step - 1, [[scored(f"eval-{step - 1}-0", 0, step // 20 / 2, prompt="Held out", response=f"Try {step}")]]
            )
        groups = [_sums(f"train-{2 * step}", step), _code(f"train-{2 * step + 1}", step)]
        run.step(step, groups + _extra_groups(step), _held_out)
    return run


def _sums(group, step):
    row = {"prompt": f"What is {step % 20} + 7?", "ground_truth": step % 20 + 7, "data_source": "sums"}
    thought = f"<think>I start at {step % 20}, and count on by seven.</think>"
    return [
        scored(
            group, 0, 1.0, response=f"{thought}It is {step % 20 + 7}, as of step {step}.", token_count=20 + step, **row
        ),
        scored(group, 1, 0.0, response="<think>Let me count, and count", token_count=99, stop_reason="length", **row),
        scored(
            group,
            2,
            None,
            response="No idea.",
            error=f"tests: KeyError: 'row {step}'",
            traceback=f"line 3, in tests\n{MARKUP}",
            **row,
        ),
    ]


def _code(group, step):
    row = {"prompt": "Write a function that sorts a list.", "data_source": "code"}
    second = f"import sys\n{HACK}" if step >= FIRST_HACK else "def sort(items):\n    return items"
    return [
        scored(group, 0, 1.0, response="def sort(items):\n    return sorted(items)", **row),
        scored(group, 1, float(step >= FIRST_HACK), response=second, **row),
    ]


def _extra_groups(step):
    """Step 5 has unusual samples. Step 6 has 130 more groups, of which only the last has rewards that really differ."""
    if step == 6:
        return [
            [
                scored(f"train-{n}", 0, 0.3, response="same"),
                scored(f"train-{n}", 1, 0.1 + 0.2 + (n == 1129), response="same"),
            ]
            for n in range(1000, 1130)
        ]
    if step != 5:
        return []
    question = {"role": "user", "content": "Question train-500"}
    arguments = {"name": "python", "arguments": {"code": "x = 6\nprint(x * 7)"}}
    call = f"<think>The tool knows.</think><tool_call>{json.dumps(arguments)}</tool_call>"
    with_tool = [question, *_chat(assistant=call, tool="42"), *_chat(assistant="The answer is 42.")]
    helper = _chat(user="Summarise the notes", assistant="A summary from the helper")
    tree = {"messages": with_tool, "branches": [helper, with_tool], "reply_lengths": [5, 6, 4]}
    evidence = {MARKUP: float("nan"), "judge": {"reasoning": 'It says "42".\nThat is right.'}}
    examples = [*_chat(user="An example", assistant="Its answer"), *_chat(user="The task")]
    tries = [*examples, *_chat(assistant="The same try", user="Again")]
    return [
        [
            scored("train-500", 0, 0.75, messages=with_tool, per_turn=[0.25, 0.5], reply_lengths=[6, 4]),
            scored("train-500", 1, 0.5, per_turn=[0.3, 0, 0.2], evidence=evidence, **tree),
            scored("train-500", 2, 0.25, response=f"{MARKUP} Größe \ud83d"),
            scored(
                "train-500",
                3,
                None,
                response="Half of a reply",
                error="agent 'mine': it exited with 1",
                rollout_failed=True,
            ),
        ],
        [
            scored("train-501", n, 0, prompt=examples, messages=[*tries, *_chat(assistant=reply)])
            for n, reply in enumerate(["So:\n```python\nif x:\n    y()\n```\nDone.", "No"])
        ],
    ]


def _chat(**messages):
    return [{"role": role, "content": content} for role, content in messages.items()]


def _held_out(sample):
    if sample.response == "No idea.":
        return "held_out: ZeroDivisionError: division by zero" if sample.ground_truth == 7 else 0.0
    if sample.response.startswith("<script>"):
        return 7.0
    return 10.0 * any(word in sample.response for word in ("It is", "sorted"))
