"""The rewards that a config names with one word. They load, run and fail like a user's."""

BUILTINS = {
    "math": "reward_workers.builtins.maths:math",
    "exact": "reward_workers.builtins.text:Exact",
    "regex": "reward_workers.builtins.text:Regex",
    "length": "reward_workers.builtins.text:Length",
}

NEED_GROUND_TRUTH = frozenset({"math", "exact"})
