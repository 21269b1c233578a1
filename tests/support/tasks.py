"""Builds tasks, and spells their examples."""

from lengthgen.tasks import TASKS


def make_task(kind, **options):
    return TASKS.choose({"kind": kind, **options}).build()


def spelled(task, sequences):
    return ["".join(task.spell(row[real])) for row, real in zip(sequences.tokens, sequences.real, strict=True)]
