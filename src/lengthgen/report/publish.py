"""Writes all that is made from a study's stored results."""

from lengthgen.report.results import StudyResult, read_study_result
from lengthgen.report.sheets import write_sheets
from lengthgen.store.folders import StudyFolder


def publish_study(folder: StudyFolder) -> StudyResult:
    """Write results.csv, the figures and the page."""
    from lengthgen.report.page import write_page  # matplotlib is slow to import

    result = read_study_result(folder)
    write_sheets(result, folder)
    write_page(result, folder.report, folder.figures)
    return result
