"""The reward `model` behind its streams, beside transformers in fixed batches of 32, in arrival order."""

import time

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.support.report import REPEATS, row
from infra.models.loading import best_device, compute_dtype
from rewardstream import Client, Sample

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
WORDS = ["the", "answer", "is", "found", "when", "we", "add", "each", "number", "to", "a", "total"]


def main() -> None:
    on_cpu = best_device().type == "cpu"
    rates = compare(MODEL, 192 if on_cpu else 16384, tolerance=1e-3 if on_cpu else 0.2)
    row("`model` on mixed lengths, samples a second", rates[0], "transformers", rates[1])


def compare(name: str, count: int, tolerance: float) -> tuple[list[float], list[float]]:
    """Our samples a second and those of transformers, once the two are seen to give the same scores.

    The lengths are log-normal, with a median of 100 tokens and a sigma of 0.8, up to 490.
    """
    chance, device = np.random.RandomState(0), best_device()
    lengths = chance.lognormal(np.log(100), 0.8, count).clip(4, 490).astype(int)
    samples = [
        Sample(prompt=f"question {n}", response=" ".join(chance.choice(WORDS, k))) for n, k in enumerate(lengths)
    ]
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name, dtype=compute_dtype(device)).to(device).eval()

    @torch.inference_mode()
    def plain(some: list[Sample]) -> list[float]:
        scores = []
        for batch in (some[start : start + 32] for start in range(0, len(some), 32)):
            pairs = [s.prompt for s in batch], [s.response for s in batch]
            scores += model(**tokenizer(*pairs, padding=True, return_tensors="pt").to(device)).logits[:, 0].tolist()
        return scores

    rates: tuple[list[float], list[float]] = [], []
    with Client.start({"model": {"use": "model", "kwargs": {"name": name}}}) as client:
        ways = (lambda some: [score.reward for score in client.score(some)]), plain
        assert np.allclose(*(way(samples[:32]) for way in ways), atol=tolerance)
        for _ in range(REPEATS):
            for way, found in zip(ways, rates, strict=True):
                began = time.perf_counter()
                way(samples)
                found.append(len(samples) / (time.perf_counter() - began))
    return rates
