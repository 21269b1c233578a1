"""Reading study files."""

import pytest

import lengthgen as lg
from lengthgen.study.file import read_study
from lengthgen.study.outranked import outranked_keys
from tests.support.commands import TINY, write_study
from tests.support.studies import ADDITION


def test_sweeps_and_seed_grids(tmp_path):
    text = (
        '[task]\nkind = "addition"\n[sweep]\nmodel.layers = [1, 2]\n[methods.a]\nsweep."task.reverse" = ["all", "none"]'
    )
    methods = read_study(write_study(tmp_path, text), ["seeds={init=[4,5],data=3}"]).methods
    assert list(methods) == [f"a layers={n} reverse={how}" for n in (1, 2) for how in ("all", "none")]
    last = methods["a layers=2 reverse=none"]
    assert (last.table["model"], last.table["task"]) == (
        {"layers": 2, "heads": 2, "width": 16, "feed_forward": 16},
        {"kind": "addition", "reverse": "none"},
    )
    assert last.seeds == [(4, 0), (4, 1), (4, 2), (5, 0), (5, 1), (5, 2)]


def test_another_task_keeps_its_length_and_another_encoding_drops_its_options(tmp_path):
    text = 'task = { kind = "copy", train_length = 40 }\nencoding = { kind = "t5", limit = 20 }\n'
    text += '[methods.a]\nsweep.task.kind = ["reverse"]\nencoding = "rope"'
    (draft,) = read_study(write_study(tmp_path, text, base="")).methods.values()
    assert (draft.table["task"], draft.table["encoding"]) == ({"kind": "reverse", "train_length": 40}, {"kind": "rope"})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_study_files_as_people_save_them(tmp_path, encoding):
    text = f'name = "café"{TINY}{ADDITION}'
    (tmp_path / "saved.TOML").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    saved, clean = read_study(tmp_path / "saved.TOML"), read_study(write_study(tmp_path, text, base=""))
    assert (saved.name, saved.methods) == (clean.name, clean.methods)


def test_an_option_without_a_kind_reaches_a_bare_kind(tmp_path):
    file = write_study(tmp_path, '[methods.a]\nencoding = "rope"\npattern = "window"\nsweep.model.layers = [1]')
    study = read_study(file, ["encoding.base=5", "pattern.size=2", "model.layers=3"])
    (draft,) = study.methods.values()
    assert (draft.table["encoding"], draft.table["pattern"]) == (
        {"kind": "rope", "base": 5},
        {"kind": "window", "size": 2},
    )
    assert outranked_keys(study) == ["methods.a keeps its own model.layers"]
    with pytest.raises(lg.InputError, match="cannot apply to a list"):
        read_study(file, ["encoding.base=5", "methods.a.encoding=['rope','t5']"])
