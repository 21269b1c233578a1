"""Runs a study's command again from a JSON file, starting at a later stage. The last queued job of a stage does so."""

import sys
from pathlib import Path

from lengthgen.launch.slurm.job import PrintingListener
from lengthgen.launch.slurm.launcher import SlurmLauncher
from lengthgen.store.files import read_json
from lengthgen.store.folders import StudyFolder
from lengthgen.study.file import StudyFile, read_methods
from lengthgen.study.stages import run_study


def resume(file: Path) -> None:
    command = read_json(file)
    study = StudyFile(
        command["label"], Path(command["origin"]), command["name"], command["overrides"], command["table"]
    )
    read_methods(study, study.table)
    folder = StudyFolder(Path(command["out"]))
    launcher = SlurmLauncher(study.slurm, wait=False)
    run_study(study, folder, command["methods"], launcher, PrintingListener(), command["first_stage"])


if __name__ == "__main__":
    resume(Path(sys.argv[1]))
