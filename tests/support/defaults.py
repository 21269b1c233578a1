"""Changes defaults, as a later release might."""

from functools import partial

from lengthgen.config import tune
from lengthgen.encodings import ENCODINGS
from lengthgen.encodings.rope_scaling import SCALINGS
from lengthgen.evaluation import EvalConfig
from lengthgen.model import ModelConfig
from lengthgen.patterns import PATTERNS
from lengthgen.tasks import TASKS
from lengthgen.training.config import SelectConfig, TrainConfig

CHANGES = {
    TrainConfig: {"learning_rate": 0.005, "clip": 0.5, "warmup": 3, "weight_decay": 0.1},
    SelectConfig: {"by": "score"},
    ModelConfig: {"norm": "layer", "init_gain": 0.5, "qk_norm": True},
    EvalConfig: {"seed": 5, "token_budget": 10**6, "threshold": 0.5},
    tune.TuneConfig: {"examples": 3},
    TASKS.kinds["text"].Config: {"held_out": 0.2},
    TASKS.kinds["majority"].Config: {"alphabet": 9},
    TASKS.kinds["flip-flop"].Config: {"ignore": 0.5},
    ENCODINGS.kinds["xpos"].Config: {"scale_base": 4.0},
    ENCODINGS.kinds["rope"].Config: {"base": 100.0},
    ENCODINGS.kinds["alibi"].Config: {"shift": 2.0},
    ENCODINGS.kinds["t5"].Config: {"buckets": 8},
    SCALINGS.kinds["yarn"].Config: {"beta_fast": 8.0},
    PATTERNS.kinds["id-window"].Config: {"ahead": 2},
    PATTERNS.kinds["window"].Config: {"sinks": 1},
}


def change_defaults(monkeypatch):
    for config, values in CHANGES.items():
        monkeypatch.setattr(config, "model_validate", partial(_validate, config.model_validate, values))


def _validate(validate, defaults, given):
    config = validate(defaults | given)
    config.model_fields_set.intersection_update(given)
    return config
