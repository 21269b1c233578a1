"""Which files count as a plug-in's inputs."""

from lengthgen.plugins.loading import import_plugin

INNER = """
import pathlib
import lengthgen as lg

RATE = (pathlib.Path(__file__).parent / "rate.txt").read_text()

class Inner(lg.Encoding):
    pass
"""
OUTER = """
import pathlib
import lengthgen as lg

INNER = lg.encoding(f"{pathlib.Path(__file__).parent}/inner.py:Inner", heads=1, head_dim=2)
"""


def test_a_plugin_answers_for_the_files_of_another_that_it_loads(tmp_path):
    for name, text in {"outer.py": OUTER, "inner.py": INNER, "rate.txt": "1"}.items():
        (tmp_path / name).write_text(text)
    assert list(import_plugin(tmp_path / "outer.py").files()) == ["inner.py", "rate.txt"]
