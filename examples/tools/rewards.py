from rewardstream import Sample


def used_the_calculator(sample: Sample) -> dict[str, float]:
    """1 for any call that worked, so that more calls earn no more."""
    calls = sample.evidence["tool_calls"]
    return {"score": float(any(not call["failed"] for call in calls)), "calls": len(calls)}
