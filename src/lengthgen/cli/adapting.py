"""The command that repairs a pretrained model."""

import shlex
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from lengthgen.cli.flags import Device


def adapt(
    model: str,
    /,
    *,
    length: str,
    out: Path,
    text: str | None = None,
    field: str | None = None,
    train_length: str | None = None,
    template: Annotated[bool | None, Parameter(negative="--no-template")] = None,
    steps: int | None = None,
    batch: int | None = None,
    lora: int | None = None,
    contexts: int | None = None,
    seed: int | None = None,
    device: Device = "auto",
    trust_code: bool = False,
    dry_run: bool = False,
) -> int:
    """Train a Hugging Face model for a longer context, and save it as a plain checkpoint. Run again, it resumes.

    It trains on short inputs, and ends with a test on real long ones. The exit code is 1 if the model is no better.

    Args:
        model: A name on the hub, or a folder. It is only read.
        length: The tokens that the model should take, such as 8k.
        out: A new folder for the checkpoint and its report.
        text: A text file, a JSON Lines file or a folder. A third is held out. By default the sample corpora.
        field: The key that holds a document in JSON Lines. By default text.
        train_length: The tokens that the model was trained on. By default what its config claims.
        template: Train and test through the model's chat template too. By default if it has one.
        steps: The most steps of training. By default 900.
        batch: Inputs per step. By default one for each of torchrun's processes.
        lora: LoRA's rank, or 0 to train the attention's matrices whole. By default 32 for a large model, or else 0.
        contexts: Long inputs in the test, with up to 16 codes each. By default 2.
        seed: Decides the inputs of training. By default 0.
        trust_code: Run code that comes with the model.
        dry_run: Show the time and the memory that it would take, and stop.
    """
    from lengthgen.adaptation.job import AdaptationJob
    from lengthgen.adaptation.options import AdaptListener, AdaptOptions
    from lengthgen.adaptation.page import scores_table
    from lengthgen.cli.terminal import show_table
    from lengthgen.report.kit.progress import ShareProgress

    given = {
        "length": length,
        "text": text,
        "field": field,
        "train_length": train_length,
        "template": template,
        "steps": steps,
        "batch": batch,
        "lora": lora,
        "contexts": contexts,
        "seed": seed,
    }
    job = AdaptationJob(model, AdaptOptions.given(given), out, device, trust_code)
    with ShareProgress("adapt") as display:
        result = job.run(AdaptListener(display.notice, display.update), dry_run)
    if result is None:
        return 0
    show_table(scores_table(result))
    print(result.verdict)
    print(f"Model: {out}\nReport: {out / result.report.relative_to(result.folder)}")
    if result.better:
        subject = job.subject
        longer = [subject.length // part for part in (4, 2, 1)]
        lengths = [subject.short, *(length for length in longer if length > subject.short)]
        probe = ["lengthgen", "probe", str(out), "--methods", "stock", "--lengths", ",".join(map(str, lengths))]
        if not subject.options.template:
            probe.append("--no-template")
        if trust_code:
            probe.append("--trust-code")
        print(f"To check it with more questions: {shlex.join(probe)}")
    return 0 if result.better else 1
