"""One reward worker and eight, on a reward that waits 20 ms."""

from benchmarks.support.report import REPEATS, row
from benchmarks.support.streams import bench


def main() -> None:
    eight, linear = [], []
    for _ in range(REPEATS):
        with bench() as on:
            on.start_ours(1, "waits")
            on.rate("trivial", 20)
            linear.append(8 * on.rate("trivial", 200))
            on.start_ours(7, "waits")
            on.rate("trivial", 160)
            eight.append(on.rate("trivial", 1600))
    row("Eight workers on a reward that waits, samples a second", eight, "8 x one worker", linear)
