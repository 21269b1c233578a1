"""Examples a second for the 1-layer, 4-head, width-512 adder on 1-30 digits, batch 100, beside x-transformers.

Usage: python benchmarks/training.py
"""

from itertools import count
from pathlib import Path

import torch
from common import print_machine, print_table, race
from torch.nn.functional import cross_entropy
from x_transformers import Decoder, TransformerWrapper

from lengthgen.methods.method import Method

BATCH, STEPS = 100, 3


def ours(one_length=False):
    table = {
        "task": {"kind": "addition", "train_length": 30, "one_length": one_length},
        "ids": {"kind": "coupled", "max_id": 202},
        "encoding": "learned",
        "model": {"layers": 1, "heads": 4, "width": 512, "feed_forward": 2048},
        "train": {"batch_size": BATCH, "learning_rate": 1e-4},
    }
    spec = Method.read(table, Path())
    task = spec.task.build()
    spec = spec.settle(task.footprint(None), task.footprint(None))
    return spec.trainer(task, 0, 0)


def peer(source):
    """The same sizes, batches, loss and optimizer, with its fused attention."""
    layers = Decoder(
        dim=512, depth=1, heads=4, attn_dim_head=128, ff_glu=True, ff_no_bias=True, use_rmsnorm=True, attn_flash=True
    )
    model = TransformerWrapper(num_tokens=source.task.vocabulary, max_seq_len=203, attn_layers=layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0, fused=True)

    def step(number):
        batch = source.batch_at(number)
        logits = model(batch.tokens, pos=batch.ids[..., 0])
        optimizer.zero_grad()
        cross_entropy(logits[batch.scored], batch.following[batch.scored]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return model, step


def several(step):
    numbers = count()
    return lambda: [step(next(numbers)) for _ in range(STEPS)]


if __name__ == "__main__":
    print_machine()
    mixed, single = ours(), ours(one_length=True)
    model, peer_step = peer(mixed)
    contenders = {
        "x-transformers, padded": (model, peer_step),
        "lengthgen, the same batches": (mixed.decoder, mixed.step),
        "lengthgen, one_length": (single.decoder, single.step),
    }
    seconds = race({name: several(step) for name, (_, step) in contenders.items()}, 5)
    rows = [
        [
            name,
            f"{sum(w.numel() for w in module.parameters()):,}",
            f"{BATCH * STEPS / seconds[name]:.0f}",
            f"{seconds['x-transformers, padded'] / seconds[name]:.2f} ×",
        ]
        for name, (module, _) in contenders.items()
    ]
    print_table(["Trainer", "parameters", "examples a second", "speed"], rows)
