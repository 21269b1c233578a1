"""A user's encoding. The stored runs know this file by its digest, so it must never change."""

import torch

import lengthgen as lg


class Tilt(lg.Encoding):
    class Config(lg.Spec):
        rate: float = 0.25
        floor: float = -8.0

    def bias(self, distance):
        return (-self.config.rate * distance.to(torch.float32)).clamp(min=self.config.floor)[None]
