"""Trains the `rope` runs of the flip-flop recipe on many more sequences, and prints their accuracy as CSV.

Usage: python scripts/flip_flop_more.py STUDY_FOLDER [SEQUENCES] > results/flip-flop-more.csv

Only reads are scored. In one layer, the score that a read gives a key depends on the key's token and distance alone. So
a small table takes the place of attention, and the rest of the layer runs on the reads only. The logits are the same.
The accuracies come from the model's own forward pass. The stored runs are not changed.
"""

import sys

import torch
from torch import Tensor, nn
from torch.nn import functional

import lengthgen as lg

END, ZERO, ONE, WRITE, READ, IGNORE = range(6)
INSTRUCTIONS = 256
BATCH = 32
LEARNING_RATE = 1e-2
TEST_SEQUENCES = 500
TRAINED_IGNORE = 0.8
IGNORE_BY_METRIC = {"token_accuracy": TRAINED_IGNORE, "token_accuracy@sparse": 0.98, "token_accuracy@dense": 0.1}


def sequences(rng: torch.Generator, count: int, ignore: float) -> Tensor:
    """Draw flip-flop sequences as (count, tokens), without the closing token."""
    draw = torch.rand(count, INSTRUCTIONS, generator=rng)
    kinds = WRITE + (draw > (1 - ignore) / 2).long() + (draw > 1 - ignore)
    kinds[:, 0] = WRITE
    kinds[:, -1] = READ
    bits = torch.randint(ZERO, ONE + 1, kinds.shape, generator=rng)
    last_write = ((kinds == WRITE) * torch.arange(INSTRUCTIONS)).cummax(1).values
    bits = torch.where(kinds == READ, bits.gather(1, last_write), bits)
    return functional.pad(torch.stack([kinds, bits], -1).flatten(1), (1, 0), value=END)


def logits_at_reads(model: nn.Module, tokens: Tensor) -> Tensor:
    """The model's logits at each read, as (reads, vocabulary)."""
    (decoder,) = model.children()
    (block,) = decoder.blocks
    table = decoder.tokens.weight
    length = tokens.shape[1]

    # RoPE turns each pair of channels as a complex number, so one product scores every token at every distance.
    normed = block.before_attention(table)
    q, k, v = (layer(normed).unflatten(1, (block.heads, -1)) for layer in (block.query, block.key, block.value))
    size = q.shape[-1]
    q, k = (torch.view_as_complex(x.unflatten(-1, (-1, 2))) for x in (q, k))
    angles = 10000 ** -(torch.arange(0, size, 2)[:, None] / size) * torch.arange(length - 1, -1, -1)
    scores = ((q[READ] * k.conj()) @ torch.polar(torch.ones_like(angles), angles)).real / size**0.5
    weights = (scores - scores.amax((0, 2), keepdim=True)).clamp(min=-60).exp()  # (token, head, distance)

    # Keys with the same token have the same value, so their weights are added up first.
    before = functional.pad(tokens.char(), (length - 1, 0), value=-1).unfold(1, length, 1)[tokens == READ]
    shares = torch.stack([own @ (before == token).float().T for token, own in enumerate(weights)])
    x = table[READ] + block.output(torch.einsum("thr,thc->rhc", shares / shares.sum(0), v).flatten(1))
    h = block.before_feed(x)
    return decoder.head(decoder.final_norm(x + block.down(block.activation(block.up(h)) * block.gate(h))))


def answers(tokens: Tensor) -> Tensor:
    return tokens[:, 1:][tokens[:, :-1] == READ]


def train(model: nn.Module, count: int, seed: int) -> None:
    rng = torch.Generator().manual_seed(seed + 1)  # seed 0 draws the tests
    steps = count // BATCH
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        tokens = sequences(rng, BATCH, TRAINED_IGNORE)
        optimizer.zero_grad()
        functional.cross_entropy(logits_at_reads(model, tokens), answers(tokens)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()


@torch.no_grad()
def accuracy(model: nn.Module, ignore: float) -> float:
    tokens = sequences(torch.Generator().manual_seed(0), TEST_SEQUENCES, ignore)
    written = torch.cat([model(part).argmax(-1)[part == READ] for part in tokens.split(10)])
    return float((written == answers(tokens)).float().mean())


if __name__ == "__main__":
    torch.set_num_threads(1)
    results = lg.read(sys.argv[1])
    count = int(sys.argv[2]) if len(sys.argv) > 2 else 1_000_000
    runs = {row["init_seed"]: row["run"] for row in results.rows if row["method"] == "rope"}
    print("method,seed,length,metric,value")
    for seed, run in runs.items():
        model = lg.load(results.folder / run)
        train(model, count, int(seed))
        for metric, ignore in IGNORE_BY_METRIC.items():
            print(f"rope,{seed},{INSTRUCTIONS},{metric},{accuracy(model, ignore):.6g}", flush=True)
