from rewardstream import PerToken


def letters(sample, broken=False):
    return float("nan") if broken else len(set(sample.response) & set("abcdefgh"))


def brief(sample):
    return PerToken([-0.125] * sample.token_count)


def truth(sample):
    return len(sample.ground_truth or "")
