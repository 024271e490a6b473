"""Does sampling by length change what is learnt? Sorts Debian's fortunes into their categories.

    apt-get install fortunes
    python -m studies.loading.learning [FORTUNES_FOLDER]

A run resumes from studies/results/learning.jsonl.
"""

import random
import re
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import mean

import torch
from torch import nn

import speedtune
from studies.tools.stopwatch import Record

CATEGORIES = ("computers", "definitions", "people", "politics", "science", "songs-poems")
EPOCHS, TARGET, WORDS = 6, 0.65, 4000
PAD = speedtune.PadCollate(mask=True)


def read_fortunes(folder: Path) -> tuple[list, list]:
    """Training and test samples. The label is the file that the package keeps a fortune in."""
    texts = [
        (re.findall(r"\w+|\S", text.lower())[:256], label)
        for label, name in enumerate(CATEGORIES)
        for text in (folder / name).read_text(errors="replace").split("\n%\n")
        if text.strip()
    ]
    random.Random(0).shuffle(texts)
    held_out = len(texts) // 5
    counts = Counter(word for words, _ in texts[held_out:] for word in words)
    ids = {word: at + 2 for at, (word, _) in enumerate(counts.most_common(WORDS - 2))}
    samples = [(torch.tensor([ids.get(w, 1) for w in words]), label) for words, label in texts]
    return samples[held_out:], sorted(samples[:held_out], key=lambda sample: len(sample[0]))


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, 32)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.encode = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
        self.classify = nn.Linear(32, len(CATEGORIES))

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = self.encode(self.embed(tokens), src_key_padding_mask=~mask) * mask[..., None]
        return self.classify(states.sum(1) / mask.sum(1, keepdim=True))


def train(sampling: str, seed: int, training: list, test: list) -> list[list[float]]:
    """Training seconds so far, and test accuracy, after each epoch."""
    torch.manual_seed(seed)
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, EPOCHS - 1)
    loader = speedtune.Config(batch_size=32, sampling=sampling).loader(training, collate_fn=PAD)
    held_out = [PAD(test[at : at + 64]) for at in range(0, len(test), 64)]
    history, seconds = [], 0.0
    for _ in range(EPOCHS):
        start = time.perf_counter()
        for tokens, labels, mask in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(tokens, mask), labels).backward()
            optimizer.step()
        schedule.step()
        seconds += time.perf_counter() - start
        with torch.no_grad():
            right = sum(int((model(x, mask).argmax(1) == y).sum()) for x, y, mask in held_out)
        history.append([seconds, right / len(test)])
    return history


def main(folder: str = "/usr/share/games/fortunes") -> None:
    record, (training, test) = Record("learning"), read_fortunes(Path(folder))
    samplings = ("random", "bucket", "tokens")
    for seed in range(3):
        for sampling in samplings:
            record.once(f"{sampling}/{seed}", train, sampling, seed, training, test)
    commonest = Counter(label for _, label in test).most_common(1)[0][1] / len(test)
    print(
        f"{len(training)} to train on, {len(test)} to test; the commonest class is {commonest:.0%}"
    )
    for sampling in samplings:
        runs = record.under(sampling).values()
        final = ", ".join(f"{run[-1][1]:.1%}" for run in runs)
        reached = [
            next((f"{s:.1f} s" for s, right in run if right >= TARGET), "never") for run in runs
        ]
        total = mean(run[-1][0] for run in runs)
        print(f"| `{sampling}` | {final} | {', '.join(reached)} | {total:.1f} s |")


if __name__ == "__main__":
    main(*sys.argv[1:])
