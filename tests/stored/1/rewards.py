def letters(sample):
    return float("nan") if sample.extra["row"] == 0 else len(set(sample.response) & set("abcdefgh"))
