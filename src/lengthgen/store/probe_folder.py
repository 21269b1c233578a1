"""Where everything lies in the folder of a probe."""

from pathlib import Path
from typing import Any

from lengthgen.store.files import digest, read_json, write_json
from lengthgen.store.folders import ResultFolder
from lengthgen.store.probe_records import Measurement, ProbeManifest


class ProbeFolder(ResultFolder[ProbeManifest]):
    """The folder of a probe: the measurements of one pretrained model on one corpus."""

    manifest_name = "probe.json"
    manifest_type = ProbeManifest

    def measurement_file(self, settings: Any) -> Path:
        """The file of the measurement that depends on just these settings."""
        return self.path / "measurements" / f"{digest(settings)}.json"

    def measurement(self, settings: Any) -> Measurement:
        file = self.measurement_file(settings)
        return Measurement.load(read_json(file), file)

    def write_measurement(self, settings: Any, measurement: Measurement) -> None:
        write_json(self.measurement_file(settings), measurement.dump(), durable=False)
