"""The command that foretells a failure."""

import json as json_module
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from lengthgen.cli.flags import Device, read_settings
from lengthgen.config.options import split_numbers
from lengthgen.errors import under


def forecast(
    source: str,
    /,
    *settings: str,
    lengths: str | None = None,
    methods: str | None = None,
    examples: int | None = None,
    text: str | None = None,
    field: str | None = None,
    train_length: str | None = None,
    template: Annotated[bool | None, Parameter(negative="--no-template")] = None,
    out: Path | None = None,
    json: bool = False,
    device: Device = "auto",
    trust_code: bool = False,
) -> None:
    """Say where a model will break, and why, without running it on a long input.

    Args:
        source: A run on text, a study's folder, or a pretrained model by its name on the hub or its folder.
        settings: For a pretrained model, METHOD.OPTION=VALUE, such as self-extend.window=256.
        lengths: Separated by commas. By default 2, 4, 8 and 16 times the trained length; for a pretrained model to 8.
        methods: Some of a study's methods, or some extensions, separated by commas. By default all.
        examples: Stand-ins at each length. By default up to 96 for a run, and 4 for a pretrained model.
        text: For a pretrained model: a text file, a JSON Lines file or a folder. By default the sample corpus.
        field: The key that holds a document of --text in JSON Lines. By default text.
        train_length: For a pretrained model: the tokens that it was trained on. By default what its config claims.
        template: For a pretrained model: ask through its chat template. By default if it has one.
        out: The folder for the page with the figures. By default out/forecast-NAME-HASH, and none with --json.
        json: Print one JSON object in place of the tables.
        trust_code: Run the code that comes with the model, or the user's classes that a run names.
    """
    from lengthgen.cli.terminal import say, show_table
    from lengthgen.forecasts import api
    from lengthgen.report.forecasts import tables
    from lengthgen.report.kit.progress import ShareProgress

    with under("--lengths"):
        numbers = None if lengths is None else split_numbers(lengths)
    names = None if methods is None else [name.strip() for name in methods.split(",") if name.strip()]
    if out is None and not json:
        out = _default_folder(source)
    with ShareProgress("forecast") as display:
        result = api.forecast(
            source,
            numbers,
            names,
            examples=examples,
            text=text,
            field=field,
            train_length=train_length,
            template=template,
            settings=read_settings(settings),
            out=out,
            device=device,
            trust_code=trust_code,
            progress=display.update,
        )
    if json:
        print(json_module.dumps(result.dump()))
        return
    for table in tables(result.methods):
        show_table(table)
    for remark in result.remarks:
        say(remark)
    print(f"Figures: {result.report}")


def _default_folder(source: str) -> Path:
    """A folder for this source alone. Runs of two studies, or two owners' models, may share their last name."""
    from lengthgen.store.files import digest, slug

    path = Path(source).expanduser().resolve()
    return Path("out") / f"forecast-{slug(path.name.lower())}-{digest(str(path))[:6]}"
