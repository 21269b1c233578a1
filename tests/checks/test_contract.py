"""Every encoding keeps the contract, and `check` catches those that do not."""

import pytest

from lengthgen.checks.contract import CHECKED_PATTERNS, contract_faults, suited_patterns
from lengthgen.encodings import ENCODINGS
from lengthgen.encodings.rope_scaling import SCALINGS
from lengthgen.patterns import PATTERNS
from lengthgen.weightings import WEIGHTINGS
from tests.support import formulas
from tests.support.commands import EXAMPLES, command
from tests.support.encodings import build_case

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def test_the_cases_cover_every_kind():
    entries = [case for case in formulas.CASES.values() if isinstance(case, dict)]
    assert {entry["kind"] for entry in entries} == set(ENCODINGS.kinds)
    last = {case[-1]["kind"] for case in formulas.CASES.values() if isinstance(case, list)}
    assert set(WEIGHTINGS.kinds) - last == {"softmax"}
    assert {entry["scaling"]["kind"] for entry in entries if "scaling" in entry} == set(SCALINGS.kinds)
    assert {rule["kind"] for rule in CHECKED_PATTERNS.values()} == set(PATTERNS.kinds)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", formulas.CASES)
def test_the_contract_holds(case, device):
    encoding = build_case(case)
    assert contract_faults(encoding, suited_patterns(encoding), device) == {}


FAULTY = """
import torch
import lengthgen as lg

class Leak(lg.Encoding):
    def transform(self, q, k, tile):
        return q, k / k.norm(dim=-1, keepdim=True).mean(2, keepdim=True)

class CacheFault(lg.Encoding):
    def embed(self, x, ids):  # counts from the start of the call, not of the sequence
        return x + torch.arange(x.shape[1]).sin()[:, None].to(x.dtype)

class Stateful(lg.Encoding):
    longest = 1
    def bias(self, distance):
        self.longest = max(self.longest, int(distance.max()))
        return -distance / self.longest

class Coarse(lg.Encoding):
    def pair_bias(self, tile):
        at_q, at_k = tile.queries.id.float() * 0.3, tile.keys.id.float() * 0.3
        return (at_q[:, None, :, None] - at_k[:, None, None, :]).cos()

class Detached(lg.Encoding):
    def __init__(self, config, shape):
        super().__init__(config, shape)
        self.rate = torch.nn.Parameter(torch.ones(()))
    def bias(self, distance):
        return -self.rate.detach() * distance
"""


@pytest.mark.parametrize(
    ("name", "failed", "passed"),
    [
        ("Leak", "causality", "state"),
        ("CacheFault", "cache", "causality"),
        ("Stateful", "state", "precision"),
        ("Coarse", "far IDs", "cache"),
        ("Detached", "gradients", "cache"),
    ],
)
def test_check_catches_faults(tmp_path, name, failed, passed):
    (tmp_path / "faulty.py").write_text(FAULTY)
    code, out, _ = command("check", f"{tmp_path}/faulty.py:{name}")
    rows = {line.split("  ")[0]: line for line in out.splitlines()}
    assert code == 1
    assert "FAILED" in rows[failed]
    assert "FAILED" not in rows[passed]


def test_check_passes_the_example():
    code, out, _ = command("check", f"{EXAMPLES}/my_encoding.py:Decay", "rate=0.3")
    assert (code, out.count(" ok ")) == (0, 8)
