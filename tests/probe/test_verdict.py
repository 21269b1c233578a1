"""A probe's verdict, on made-up losses."""

from dataclasses import replace

from lengthgen.probe import verdict
from lengthgen.probe.results import ProbeResult
from lengthgen.store.folders import ProbeFolder
from tests.support.pinned import STORED


def verdict_on(tmp_path, losses):
    """Four passages a cell, whose differences are steady to within 0.001."""
    results = [
        {"measure": "loss", "method": name, "length": length, "loss": loss + passage + (-1) ** passage * length / 2**18}
        | {"bytes": 8, "positions": [], "memory": None, "seconds": 1}
        for name, row in losses.items()
        for length, loss in zip((16, 32, 64, 128), row, strict=True)
        for passage in range(4)
    ]
    stored = ProbeFolder(STORED / "probe-format-1").manifest()
    assert (stored.claimed, stored.trained, stored.reference) == (64, 64, 64)
    made_up = replace(stored, lengths=[16, 32, 64, 128], shown=list(losses), chosen="yarn", results=results)
    ProbeFolder(tmp_path).write_manifest(made_up)
    return dict(verdict.sentences(ProbeResult(ProbeFolder(tmp_path))))


def test_the_verdict_follows_from_the_numbers(tmp_path):
    base = {"stock": [3.5, 3.0, 3.0, 7.0], "truncate": [3.5, 3.0, 3.0, 3.0]}
    said = verdict_on(tmp_path, base | {"yarn": [3.7, 3.2, 3.2, 3.1]})
    assert said["Stable"] == "Up to 64 tokens. At 128 the loss goes from 4.50 to 8.50."
    assert said["More context helps"].startswith("Up to 32 tokens: the step from 16 gains +0.500")
    assert said["Best method"].startswith("Nothing beats truncation")
    assert "+0.200" in said["Cost on short inputs"]
    assert verdict_on(tmp_path, base | {"yarn": [3.7, 3.2, 3.2, 2.9]})["Best method"].startswith("yarn")
