"""A user's classes, which use every hook. The stored runs know this file by its digest, so it must never change."""

import torch

import lengthgen as lg


class Double(lg.Task):
    symbols = "abc="

    def example(self, rng, length):
        text = "".join("abc"[n] for n in rng.integers(0, 3, length))
        places = list(range(2, length + 2))
        return lg.Example(text + "=", "".join(2 * letter for letter in text), [*places, 1, *sorted(2 * places)])


class Stairs(lg.Encoding):
    class Config(lg.Spec):
        step: int = 1
        last: int | None = None

        def fill(self, extent):
            return self.defaults(last=extent.train_id)

    per_layer = True

    def __init__(self, config, shape):
        super().__init__(config, shape)
        self.slope = torch.nn.Parameter(torch.rand(shape.heads))
        self.gate = torch.nn.Linear(shape.width, 1, bias=False)

    def embed(self, x, ids):
        return x + 0.01 * (ids % 2)

    def note(self, hidden, real, last):
        return self.gate(hidden)

    def transform(self, q, k, tile):
        return q * (1 + tile.queries.index[:, None, :, None] % 2), k

    def bias(self, distance):
        return -self.slope[:, None] * (distance // self.config.step).clamp(max=self.config.last)

    def pair_bias(self, tile):
        return (tile.keys.notes[self].mT * (tile.distance % 2 + tile.is_sink))[:, None]

    def rescore(self, scores, tile):
        return 5 * (scores / 5).tanh()
