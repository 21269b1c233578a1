"""The command that finds a rule in a file of pairs."""

from pathlib import Path

from lengthgen.errors import NoRuleError


def discover(
    pairs: Path,
    /,
    *overrides: str,
    out: Path | None = None,
    oracle: str | None = None,
    prompt_field: str = "prompt",
    answer_field: str = "answer",
    jobs: int | None = None,
    device: str = "auto",
) -> int:
    """Find which characters decide each character of your answers, and train a model that reads those.

    Args:
        pairs: A JSON Lines or CSV file of prompts and answers, such as 653 + 49 and 702.
        overrides: KEY=VALUE, to change the study: seeds=5, train.steps=8000.
        out: The study's folder. By default out/NAME, after the file.
        oracle: FILE.py:FUNCTION, from a prompt to its answer. It fills the pairs' gaps, and tests at length 1,000.
        prompt_field: The column or key of the prompt.
        answer_field: The column or key of the answer.
        jobs: Runs at once. By default one per core or GPU.
        device: auto, cpu, cuda, cuda:N or mps.
    """
    from lengthgen.cli.studies import run
    from lengthgen.cli.terminal import say
    from lengthgen.data.pair_files import Fields
    from lengthgen.discovery.study import prepare
    from lengthgen.store.files import slug

    out = (out or Path("out") / slug(pairs.stem)).expanduser()
    try:
        found = prepare(pairs, out, Fields(prompt_field, answer_field), oracle, overrides)
    except NoRuleError as error:
        print(error)
        return 1
    for notice in found.notices:
        say(notice)
    print(found.text, end="\n\n", flush=True)
    return run(str(found.study_file), *overrides, out=out, jobs=jobs, device=device)
