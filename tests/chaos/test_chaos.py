"""A run and a client go through seeded faults, and a ledger checks every sample. TEST_SEED gives other faults."""

import os
import random
import time

import pytest

from tests.chaos.faults import FAULTS
from tests.chaos.world import GROUP_SIZE, GROUPS, World
from tests.support.files import eval_lines


@pytest.mark.parametrize(
    "is_whole",
    [
        pytest.param(False, marks=[pytest.mark.slow, pytest.mark.timeout(900)], id="each fault once"),
        pytest.param(True, marks=[pytest.mark.chaos, pytest.mark.timeout(7200)], id="whole"),
    ],
)
def test_no_fault_loses_a_sample_counts_one_twice_or_hangs_the_run(tmp_path, tiny_model, is_whole):
    chance, began = random.Random(int(os.environ.get("TEST_SEED", 0))), time.monotonic()
    plan = [name for name, (times, _) in FAULTS.items() for _ in range(times if is_whole else 1)]
    chance.shuffle(plan)
    with World(tmp_path, tiny_model) as world:
        world.start()
        world.settle()
        for number, name in enumerate(plan, 1):
            print(f"{time.monotonic() - began:4.0f} s, step {world.steps()}, fault {number}: {name}", flush=True)
            world.send(500)
            time.sleep(chance.uniform(0.02, 0.3))
            FAULTS[name][1](world, chance)
            if chance.random() < 0.4:  # otherwise the next fault strikes during the recovery
                world.settle()
        world.settle()
        assert world.ledger.checked == world.sent
        assert world.servers.master.client.xlen("rs:{tiny}:dead") == 0
        steps = world.finish()

    ledger = world.ledger
    ledger.check_replies(world.servers.losses)
    ledger.check_training(tmp_path, steps, GROUPS, GROUP_SIZE)
    evaluations = eval_lines(tmp_path)
    assert [line["step"] for line in evaluations] == sorted({*range(0, steps, 10), steps})
    assert evaluations[-1]["eval/own"] > 0.9 > evaluations[0]["eval/own"]
    print(
        f"{len(plan)} faults, {world.sent} samples of a client and {steps} steps: {ledger.checked} outcomes checked. "
        f"{ledger.failed} failed, all by the judge's fault"
    )
