"""Where everything lies in the folder of a probe."""

from pathlib import Path
from typing import Any

from lengthgen.errors import DamagedError
from lengthgen.store.files import FORMAT, digest, read_versioned, write_checked, write_json
from lengthgen.store.folders import ResultFolder
from lengthgen.store.migrate import old_measurement_file, read_old_measurement, read_probe
from lengthgen.store.probe_records import Measurement, ProbeManifest
from lengthgen.store.records import dump_record, load_record

Settings = dict[str, Any]
"""All that a measurement depends on. Equal settings have one result, whichever method asks for it."""


class ProbeFolder(ResultFolder):
    """The folder of a probe: the measurements of one pretrained model on one corpus. Reading never writes to it."""

    manifest_name = "probe.json"

    def manifest(self) -> ProbeManifest:
        return load_record(ProbeManifest, read_probe(self.manifest_file), self.manifest_file)

    def write_manifest(self, manifest: ProbeManifest) -> None:
        write_checked(self.manifest_file, {**dump_record(manifest), "format": FORMAT})

    def measurement_file(self, settings: Settings) -> Path:
        return self.path / "measurements" / f"{digest(settings)}.json"

    def measurement(self, settings: Settings) -> Measurement:
        file = self.measurement_file(settings)
        if file.exists():
            return Measurement.load(read_versioned(file), file)
        file = old_measurement_file(self.path, settings)
        return Measurement.load(read_old_measurement(file), file)

    def has_measurement(self, settings: Settings) -> bool:
        """Whether a measurement is stored. A damaged one counts as missing, so that it is taken again."""
        try:
            self.measurement(settings)
        except (FileNotFoundError, DamagedError):
            return False
        return True

    def write_measurement(self, settings: Settings, measurement: Measurement, durable: bool = False) -> None:
        table = {"format": FORMAT, "settings": settings, **measurement.dump()}
        write_json(self.measurement_file(settings), table, durable)

    def migrate_measurement(self, settings: Settings) -> None:
        """Move a measurement of an older format to today's file. The old file goes only once the new one is on disk."""
        old_file = old_measurement_file(self.path, settings)
        if old_file.exists() and self.has_measurement(settings):
            self.write_measurement(settings, self.measurement(settings), durable=True)
            old_file.unlink()
