"""The answers before and after training, which `run` prints at its end."""

from rewardstream.run.progress import print_answers
from tests.support.run_folders import RunWriter, scored


def test_a_failed_rollout_does_not_pair_the_answers_to_different_prompts(tmp_path, capsys):
    run = RunWriter(tmp_path)
    for step, failed in ((0, None), (5, 0)):
        samples = [
            scored(f"eval-{step}-{n}", 0, n, prompt=f"Q{n}", response=f"A{n} at {step}", rollout_failed=n == failed)
            for n in range(2)
        ]
        run.evaluation(step, [[sample] for sample in samples])
    print_answers(run.output)
    assert " ".join(capsys.readouterr().out.split()) == "Q1 before: A1 at 0 (reward 1) after: A1 at 5 (reward 1)"
