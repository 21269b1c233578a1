"""The causal convolution, against a sum written out token by token."""

import pytest
import torch

import lengthgen as lg
from lengthgen.certify.certificate import check_conditions
from lengthgen.model.block import CausalConvolution, Packing
from tests.support.trainers import trainer_for


def written_out(weight, row):
    taps = weight.shape[2]
    mixed = [sum(weight[:, 0, -1 - back] * row[i - back] for back in range(min(taps, i + 1))) for i in range(len(row))]
    return [own + mix for own, mix in zip(row, mixed, strict=True)]


@pytest.mark.parametrize("seed", range(8))
def test_any_padding_and_any_pieces_give_the_written_sum(seed):
    torch.manual_seed(seed)
    layer, x = CausalConvolution(5, 2 + seed % 4, "site").double(), torch.randn(3, 12, 5, dtype=torch.float64)
    real = torch.rand(3, 12) < (0.6 if seed % 2 else 2)
    wanted = torch.stack([y for row, mask in zip(x, real, strict=True) for y in written_out(layer.weight, row[mask])])
    for cuts, cache in (([], None), (sorted((1 + torch.randperm(11)[:5]).tolist()), lg.Cache())):
        parts = []
        for piece, mask in zip(x.tensor_split(cuts, 1), real.tensor_split(cuts, 1), strict=True):
            rows = Packing(*mask.shape, None if mask.all() else mask)
            parts.append(rows.unpack(layer(rows.pack(piece), rows, cache)))
        torch.testing.assert_close(torch.cat(parts, 1)[real], wanted)


def test_a_model_with_one_is_not_certified():
    local = {"ids": "coupled", "encoding": "offset-table", "pattern": "id-window"}
    trainer = trainer_for(**local, model={"layers": 1, "convolution": 2})
    with pytest.raises(lg.InputError, match=r"model\.convolution"):
        check_conditions(trainer.decoder, trainer.scheme, trainer.task)


def test_one_tap_is_refused():
    with pytest.raises(lg.InputError, match="write true"):
        trainer_for(model={"convolution": 1})
