"""Writing the files of a small project, and reading the results of its run."""

import json
from textwrap import dedent


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    """Return the complete lines of a JSON Lines file, which may be missing or still growing."""
    return parse_jsonl(path.read_text()) if path.exists() else []


def parse_jsonl(text):
    return [json.loads(line) for line in text.split("\n")[:-1]]


def write_code(path, code):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(dedent(code))
    return path


def write_project(folder, model, *, run="tiny", **sections):
    """Write a project that teaches a tiny model to write the letter a, and return the path of its config.

    `sections` replace those of the config. The reward records each call in `calls.jsonl`. While a file named `bug`
    exists, the reward fails from step 3 on. While a file named `hold` exists, it pauses from step 25 on.
    """
    write_jsonl(folder / "train.jsonl", [{"prompt": f"{n}?", "row": n} for n in range(400)])
    write_jsonl(folder / "eval.jsonl", [{"prompt": f"{n}.", "row": -1 - n} for n in range(6)])
    write_code(
        folder / "rewards.py",
        """
        import json, os, pathlib, time
        from rewardstream import Unavailable

        HERE = pathlib.Path(__file__).parent

        def letters(sample, seconds=0):
            if (HERE / "bug").exists() and sample.step >= 3:
                return 1 / 0
            if (HERE / "hold").exists() and sample.step >= 25:
                raise Unavailable(0.2)
            began = time.monotonic()
            time.sleep(seconds)
            call = {"step": sample.step, "worker": os.getppid(), "began": began, "ended": time.monotonic()}
            with open(HERE / "calls.jsonl", "a") as file:
                file.write(json.dumps({**sample.extra, **call}) + "\\n")
            return sample.response.count("a") / 4
        """,
    )
    config = {
        "run": run,
        "output": "out",
        "model": {"name": str(model)},
        "data": {"train": "train.jsonl", "eval": "eval.jsonl"},
        "rollout": {"group_size": 4, "max_new_tokens": 4},
        "rewards": {"letters": {"use": "rewards.py:letters"}},
        "trainer": {"steps": 30, "groups_per_step": 4, "learning_rate": 0.01, "checkpoint_every": 4},
    }
    (folder / "config.yaml").write_text(json.dumps(config | sections))
    return folder / "config.yaml"


def step_lines(folder):
    """Return the metrics of each training step of the project in `folder`."""
    return [line for line in read_jsonl(folder / "out" / "metrics.jsonl") if "reward/mean" in line]


def eval_lines(folder):
    """Return the metrics of each evaluation of the project in `folder`."""
    return [line for line in read_jsonl(folder / "out" / "metrics.jsonl") if "eval/mean" in line]
