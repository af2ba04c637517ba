"""A run and a client go through seeded faults, and a ledger checks every sample. TEST_SEED gives other faults."""

import os
import random
import time

import pytest

from tests.chaos.deployment import GROUP_SIZE, GROUPS, MAX_STALENESS, Deployment
from tests.chaos.faults import FAULTS
from tests.support.files import eval_lines


@pytest.mark.parametrize(
    "is_whole",
    [
        pytest.param(False, marks=[pytest.mark.slow, pytest.mark.timeout(1500)], id="each fault once"),
        pytest.param(True, marks=[pytest.mark.chaos, pytest.mark.timeout(7200)], id="whole"),
    ],
)
def test_no_fault_loses_a_sample_counts_one_twice_or_hangs_the_run(tmp_path, tiny_model, is_whole):
    rng = random.Random(int(os.environ.get("TEST_SEED", 0)))
    began = time.monotonic()
    plan = [name for name, (times, _) in FAULTS.items() for _ in range(times if is_whole else 1)]
    rng.shuffle(plan)
    with Deployment(tmp_path, tiny_model) as deployment:
        deployment.start()
        deployment.settle()
        for number, name in enumerate(plan, 1):
            print(f"{time.monotonic() - began:4.0f} s, step {deployment.steps()}, fault {number}: {name}", flush=True)
            deployment.send(500)
            time.sleep(rng.uniform(0.02, 0.3))
            _, inject = FAULTS[name]
            inject(deployment, rng)
            if rng.random() < 0.4:  # otherwise the next fault strikes during the recovery
                deployment.settle()
        deployment.settle()
        assert deployment.ledger.checked == deployment.sent
        assert deployment.servers.master.client.xlen("rs:{tiny}:dead") == 0
        steps = deployment.finish()
        assert deployment.servers.master.client.hkeys("rs:{tiny}:large") == [], "large values were left in Redis"

    ledger = deployment.ledger
    ledger.check_replies(deployment.servers.losses)
    ledger.check_training(tmp_path, steps, GROUPS, GROUP_SIZE, MAX_STALENESS)
    evaluations = eval_lines(tmp_path)
    assert [line["step"] for line in evaluations] == sorted({*range(0, steps, 10), steps})
    assert evaluations[-1]["eval/own"] > 0.9 > evaluations[0]["eval/own"]
    print(
        f"{len(plan)} faults, {deployment.sent} samples of a client and {steps} steps: "
        f"{ledger.checked} outcomes checked. {ledger.failed} failed, all by the judge's fault"
    )
