"""The Python call that adapts a model."""

from collections.abc import Callable
from pathlib import Path

from lengthgen.adaptation.job import AdaptationJob
from lengthgen.adaptation.options import AdaptListener, AdaptOptions
from lengthgen.adaptation.result import Adaptation
from lengthgen.errors import InputError


def adapt(
    model: str | Path,
    length: int | str,
    out: str | Path,
    *,
    text: str | Path | None = None,
    field: str | None = None,
    train_length: int | str | None = None,
    template: bool | None = None,
    steps: int | None = None,
    batch: int | None = None,
    lora: int | None = None,
    contexts: int | None = None,
    seed: int | None = None,
    device: str = "auto",
    trust_code: bool = False,
    progress: Callable[[str], None] | None = None,
) -> Adaptation | None:
    """Train a pretrained model for a longer context on short inputs, save it, and test it on real long ones.

    Called again, it resumes. Under torchrun, every process but the first returns None.

    Args:
        model: A name on the hub, or a folder. It is only read.
        length: The tokens that the model should take.
        out: A new folder for the checkpoint and its report.
        text: A text file, a JSON Lines file or a folder. A third is held out. By default the sample corpora.
        field: The key that holds a document in JSON Lines. By default "text".
        train_length: The tokens that the model was trained on. By default what its config claims.
        template: Train and test through the model's chat template too. By default if it has one.
        steps: The most steps of training. By default 900.
        batch: Inputs per step. By default one for each process.
        lora: LoRA's rank, or 0 to train the attention's matrices whole. By default 32 for a large model, or else 0.
        contexts: Long inputs in the test, with up to 16 codes each. By default 2.
        seed: Decides the inputs of training.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        trust_code: Run the code that comes with the model.
        progress: Is told each notice and each forecast, as with `print`.
    """
    if not isinstance(model, str | Path):
        raise InputError(f"expected a name or a folder, not a {type(model).__name__}. Save the model first.", "model")
    given = {
        "length": length,
        "text": text and str(text),
        "field": field,
        "train_length": train_length,
        "template": template,
        "steps": steps,
        "batch": batch,
        "lora": lora,
        "contexts": contexts,
        "seed": seed,
    }
    job = AdaptationJob(str(model), AdaptOptions.given(given), Path(out), device, trust_code)
    return job.run(AdaptListener(progress or (lambda _: None)))
