"""The reward `model` behind its streams, beside transformers in fixed batches of 32, in arrival order."""

import time

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.report import REPEATS, row
from infra.models.loading import best_device, compute_dtype
from rewardstream import Client, Sample

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
WORDS = ["the", "answer", "is", "found", "when", "we", "add", "each", "number", "to", "a", "total"]


def main() -> None:
    """The lengths are log-normal, with a median of 100 tokens and a sigma of 0.8, up to the model's limit."""
    chance, device = np.random.RandomState(0), best_device()
    lengths = chance.lognormal(np.log(100), 0.8, 192 if device.type == "cpu" else 16384).clip(4, 490).astype(int)
    samples = [
        Sample(prompt=f"question {n}", response=" ".join(chance.choice(WORDS, k))) for n, k in enumerate(lengths)
    ]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, dtype=compute_dtype(device)).to(device).eval()

    @torch.inference_mode()
    def plain(some: list[Sample]) -> list[float]:
        scores = []
        for batch in (some[start : start + 32] for start in range(0, len(some), 32)):
            pairs = [s.prompt for s in batch], [s.response for s in batch]
            scores += model(**tokenizer(*pairs, padding=True, return_tensors="pt").to(device)).logits[:, 0].tolist()
        return scores

    rates: tuple[list[float], list[float]] = [], []
    with Client.start({"model": {"use": "model", "kwargs": {"name": MODEL}}}) as client:
        ways = (lambda some: [score.reward for score in client.score(some)]), plain
        assert np.allclose(*(way(samples[:32]) for way in ways), atol=1e-3 if device.type == "cpu" else 0.2)
        for _ in range(REPEATS):
            for way, found in zip(ways, rates, strict=True):
                began = time.perf_counter()
                way(samples)
                found.append(len(samples) / (time.perf_counter() - began))
    row("`model` on mixed lengths, samples a second", rates[0], "transformers", rates[1])
