"""Builds tiny trainers."""

import json
import random
from pathlib import Path

from lengthgen.methods.method import Method
from lengthgen.tasks import Size


def trainer_for(init_seed=0, data_seed=0, *, folder=None, device="cpu", **table):
    table = {"task": "addition", **table, "model": {"width": 16, "heads": 2, **table.get("model", {})}}
    spec = Method.read(table, Path())
    task = spec.task.build()
    if folder is not None:
        task.prepare(folder, folder)
    spec = spec.settle(task.footprint(None), task.footprint(Size(30)))
    return spec.trainer(task, init_seed, data_seed, device)


def gradients(trainer):
    return {key: weight.grad for key, weight in trainer.decoder.named_parameters()}


def short_documents(folder):
    """Writes a corpus in which most documents are shorter than the training length, and returns its task."""
    rng = random.Random(0)
    texts = ["".join(rng.choices("abcdefgh ", k=rng.choice([1, 3, 7, 12, 30]))) for _ in range(200)]
    (folder / "short.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return {"kind": "text", "path": "short.jsonl", "train_length": 20}


VARIED_METHODS = [
    {"encoding": "learned", "ids": "coupled", "model": {"layers": 1}},
    {"encoding": ["rope", "t5"], "model": {"norm_at": "both", "qk_norm": True}},
    {"encoding": "fire", "ids": "randomized", "model": {"norm": "layer", "bias": True, "activation": "gelu"}},
    {"encoding": "forgetting", "pattern": {"kind": "window", "size": 5, "sinks": 1}},
    {
        "encoding": "offset-table",
        "ids": "coupled",
        "pattern": "id-window",
        "task": {"kind": "minesweeper", "train_length": 3},
    },
    {"encoding": "alibi", "model": {"convolution": 3}},
    {
        "encoding": ["learned", "rope"],
        "per_layer": [{"pattern": "window"}, {"encoding": "ssmax"}],
        "model": {"loops": 2},
    },
    {"encoding": "path", "per_layer": [{"weighting": "entmax"}, {"encoding": "cope"}], "weighting": "stick-breaking"},
    {"encoding": ["xpos", "t5"], "model": {"heads": 4, "kv_heads": 2, "qk_norm": True, "orthogonal": True}},
]
