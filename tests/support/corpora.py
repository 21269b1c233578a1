"""Writes and tokenizes small corpora."""

from lengthgen.tasks import TASKS

DOCUMENTS = [f"Café “{n}” costs €{n}.\nA second line, number {n * n}.\n" * (3 + n) for n in range(12)]


def prepared(tmp_path, path, **options):
    task = TASKS.choose({"kind": "text", "path": path, "train_length": 4, **options}).build()
    return task, task.prepare(tmp_path, tmp_path / "cache")


def write_folder(folder, save=str.encode, name="{}.txt"):
    folder.mkdir()
    for n, text in enumerate(DOCUMENTS):
        (folder / name.format(n)).write_bytes(save(text))
