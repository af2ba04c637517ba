"""The rewards that a config names with one word. They load, run and fail like a user's."""

BUILTINS = {
    "math": "reward_workers.builtins.maths:math",
    "code": "reward_workers.builtins.code:Code",
    "exact": "reward_workers.builtins.text:Exact",
    "regex": "reward_workers.builtins.text:Regex",
    "length": "reward_workers.builtins.text:Length",
    "model": "reward_workers.models.local:LocalModel",
    "judge": "reward_workers.builtins.judge:Judge",
}
WITH_A_SERVER = {**BUILTINS, "model": "reward_workers.models.served:ServedModel"}

NEED_GROUND_TRUTH = frozenset({"math", "code", "exact"})
