"""Runs a study's command again from a JSON file, starting at a later stage. The last queued job of a stage does so."""

import sys
from pathlib import Path

from lengthgen.launch.slurm.job import PrintingListener
from lengthgen.launch.slurm.launcher import SlurmLauncher
from lengthgen.report.publish import publish_study
from lengthgen.store.files import read_json
from lengthgen.store.folders import StudyFolder
from lengthgen.store.records import load_record
from lengthgen.study.file import StudyFile, read_methods
from lengthgen.study.stages import Command, run_study, stages_of


def resume(file: Path) -> None:
    command = load_record(Command, read_json(file), file)
    study = StudyFile(command.label, command.origin, command.name, command.overrides, command.table)
    read_methods(study, study.table)
    folder = StudyFolder(command.out)
    if command.first_stage < len(stages_of(study, command.methods)):
        launcher = SlurmLauncher(study.slurm, wait=False)
        outcome = run_study(study, folder, command.methods, launcher, PrintingListener(), command.first_stage)
        for run, cause in outcome.failures.items():
            print(f"{run}: {cause}")
    else:  # only the report is left, which a node without sbatch can write too
        with folder.claimed(SlurmLauncher.lock_seconds):
            publish_study(folder)


if __name__ == "__main__":
    resume(Path(sys.argv[1]))
