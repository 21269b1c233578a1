"""Every signature, flag and study key that the released manual shows is still there, and what is added is optional."""

import inspect
import json
from typing import Literal, get_args, get_origin

import pytest

import lengthgen as lg
from lengthgen.attention import Shape, Tile, Tokens
from lengthgen.cli import app
from lengthgen.cli.catalogue import families
from lengthgen.diagnostics.diagnosis import Diagnosis
from lengthgen.pretrained.extension import Extension
from lengthgen.probe.options import ProbeOptions
from lengthgen.recipes import names as recipe_names
from lengthgen.runs.loading import TrainedModel
from lengthgen.study.file import read_study
from lengthgen.study.summary import Results
from lengthgen.theory.curves import ScoreCurve
from tests.support.pinned import pinned

# Objects that a program gets from the library, or that its hooks are given. It never builds them.
HANDED = {
    "run()": Results,
    "load()": TrainedModel,
    "diagnose()": Diagnosis,
    "score_curve()": ScoreCurve,
    "extend()": Extension,
    "shape": Shape,
    "tile": Tile,
    "tile.keys": Tokens,
}
REQUIRED = "required"


def parameters(function):
    found = {}
    for place, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        where = parameter.kind.description + ("" if parameter.kind >= parameter.KEYWORD_ONLY else f" {place}")
        default = "optional" if variadic else REQUIRED if parameter.default is parameter.empty else parameter.default
        found[name] = f"{where}, {default}"
    return found


def members(label, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("lengthgen")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(names - {"model_config"}):
        if not name.startswith("_") or name in ("__len__", "__enter__", "__exit__"):
            member = getattr(cls, name, None)
            yield (
                f"{label}.{name}",
                parameters(member) if inspect.isfunction(member) or inspect.ismethod(member) else {},
            )


def python_interface():
    found = {}
    for name in lg.__all__:
        value = getattr(lg, name)
        found[name] = parameters(value)
        found |= dict(members(name, value) if inspect.isclass(value) else ())
    for label, cls in HANDED.items():
        found |= dict(members(label, cls))
    return found


def command_line():
    found = {}
    for name in (name for name in app if not name.startswith("-")):
        arguments, found[name] = app[name].assemble_argument_collection(), {}
        for place, argument in enumerate(arguments):
            flag, info = argument.name if argument.name.startswith("-") else f"argument {place}", argument.field_info
            found[name][flag] = REQUIRED if argument.required else "optional" if info.default is info.empty else None
            found[name][flag] = found[name][flag] or str(info.default)
    for name, field in ProbeOptions.model_fields.items():  # an open flag takes its folder's value, or else these
        if found["probe"].get(f"--{name}") == "None":
            default = field.default
            found["probe"][f"--{name}"] = ",".join(default) if isinstance(default, list) else str(default)
    return found


def study_keys():
    found = {"recipes": dict.fromkeys(recipe_names(), "exists")}
    for family, kinds in families().items():
        for kind, (_, config) in kinds.items():
            found[f"{family}.{kind}"] = options = {}
            for name, field in config.model_fields.items():
                options[name] = REQUIRED if field.is_required() else json.dumps(field.default)
                if get_origin(field.annotation) is Literal:
                    options |= {f"{name} = {value}": "allowed" for value in get_args(field.annotation)}
    return found


def breaks(released, now):
    """What a program written against `released` would trip over."""
    found = [f"{owner} is gone" for owner in released if owner not in now]
    for owner in released.keys() & now.keys():
        for name in sorted(released[owner].keys() | now[owner].keys()):
            was, current = released[owner].get(name), now[owner].get(name, "gone")
            if current.endswith(REQUIRED) if was is None else was != current:
                found.append(f"{owner}, {name}: was {was}, and is {current}")
    return found


@pytest.mark.parametrize("describe", [python_interface, command_line, study_keys], ids=lambda f: f.__name__)
def test_nothing_released_has_changed(describe):
    assert breaks(pinned(describe.__name__), describe()) == []


@pytest.mark.parametrize(
    ("changed", "count"),
    [
        (lambda a, b=1, *, c=2, new=3: None, 0),
        (lambda a, b=1, *, c=2, new: None, 1),
        (lambda a, b=5, *, c=2: None, 1),
        (lambda a, *, b=1, c=2: None, 1),
        (lambda a, new=0, b=1, *, c=2: None, 1),
        (lambda a, b=1: None, 1),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(changed, count):
    assert len(breaks({"f": parameters(lambda a, b=1, *, c=2: None)}, {"f": parameters(changed)})) == count


def test_every_top_level_key_is_read_at_the_top_and_in_a_method(tmp_path):
    keys = """
        seeds = { init = [1], data = 2 }
        ids = "coupled"
        encoding = ["rope", "t5"]
        pattern = "window"
        task.kind = "copy"
        model.layers = 1
        train.steps = 1
        eval.examples = 1
        sweep.model.heads = [1, 2]
    """
    for text in (f"{keys}[methods.a]", f"[methods.a]{keys}"):
        (tmp_path / "study.toml").write_text(f'name = "every key"\nslurm.time = 5\n{text}')
        study = read_study(tmp_path / "study.toml")
        assert (study.name, study.slurm.time, list(study.methods)) == ("every key", 5, ["a heads=1", "a heads=2"])
        assert study.methods["a heads=2"].seeds == [(1, 0), (1, 1)]


def weight_names():
    kinds = [*families()["encodings"], ["t5", "fire"]]
    weights = {str(kind): lg.encoding(kind, heads=2, head_dim=4).state_dict() for kind in kinds}
    return {kind: {name: list(weight.shape) for name, weight in own.items()} for kind, own in weights.items()}


def test_a_users_checkpoint_of_an_encoding_still_fits():
    released = pinned("weight_names")
    assert {kind: weights for kind, weights in weight_names().items() if kind in released} == released
