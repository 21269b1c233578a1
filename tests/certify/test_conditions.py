"""Which models a certificate can cover."""

import pytest
from torch import nn

import lengthgen as lg
from lengthgen.certify.certificate import check_conditions
from lengthgen.ids.coupled import CoupledIds
from lengthgen.model import ModelConfig
from lengthgen.patterns import IdWindowPattern
from tests.support.commands import EXAMPLES, command
from tests.support.trainers import trainer_for


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("methods.local-coupling.encoding=learned", "Learned"),
        ("methods.local-coupling.encoding=rope", "RoPE"),
        ("model.layers=2", "2 layers"),
        ("methods.local-coupling.pattern=causal", "not bounded"),
        ("methods.local-coupling.ids=sequential", "IDs are not the task's own"),
        ("model.loops=2", "model.loops"),
        ("methods.local-coupling.weighting=entmax", "whole row of keys (Entmax)"),
        ("methods.local-coupling.per_layer=[{pattern = 'causal'}]", "not bounded"),
        ("methods.local-coupling.per_layer=[{encoding = 'cope'}]", "whole row of keys (CoPE)"),
        (f"model.block={EXAMPLES}/my_block.py:Parallel", "Parallel"),
        (f"model.kind={EXAMPLES}/my_model.py:Recurrent", "Recurrent"),
        (f"methods.local-coupling.pattern={EXAMPLES}/my_pattern.py:Dilated", "not bounded"),
        ("task.reverse=none", "no state machine"),
    ],
)
def test_other_kinds_of_model_are_refused(tmp_path, change, reason):
    code, _, err = command("run", "certified-addition", change, "--out", tmp_path / "out")
    assert code == 2
    assert reason in err


def test_certify_refuses_a_stored_run_of_another_kind(tmp_path):
    command("construct", "--out", tmp_path / "run")
    code, _, err = command("certify", tmp_path / "run")
    assert code == 2
    assert "cannot be certified" in err


LOCAL = {"ids": "coupled", "encoding": "offset-table", "pattern": "id-window", "model": {"layers": 1}}
WINDOW = {"behind": 0, "ahead": 1, "sinks": 1}


class LaterConfig(ModelConfig):
    memory: int = 1


class NarrowerWindow(IdWindowPattern):
    pass


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: setattr(model, "config", LaterConfig(**model.config.model_dump(), memory=2)), "model.memory"),
        (lambda model: model.blocks[0].add_module("mixer", nn.Conv1d(16, 16, 3)), "Conv1d"),
        (lambda model: setattr(model, "weighting", "stick-breaking"), "weighting"),
        (lambda model: setattr(model, "patterns", [NarrowerWindow(model.patterns[0].config)]), "not bounded by ID"),
        (lambda model: model.chains.append(lg.encoding(["alibi"], heads=2, head_dim=8)), "ALiBi"),
    ],
    ids=["an option", "a module", "a choice", "a pattern", "a later layer's encoding"],
)
def test_whatever_is_not_known_to_be_local_is_refused(change, reason):
    trainer = trainer_for(**LOCAL)
    assert check_conditions(trainer.decoder, trainer.scheme, trainer.task).window == WINDOW
    change(trainer.decoder)
    with pytest.raises(lg.InputError, match=reason):
        check_conditions(trainer.decoder, trainer.scheme, trainer.task)


def test_what_a_users_class_declares_does_not_put_it_on_the_list():
    class Ids(CoupledIds):
        pass

    class Rows(lg.Encoding):
        length_free = True

        def rescore_rows(self, scores, q, visible, tile):
            return scores.cumsum(-1)

    trainer = trainer_for(**LOCAL)
    trainer.decoder.chains.append(lg.encoding([Rows], heads=2, head_dim=8))
    with pytest.raises(lg.InputError, match=r"\(Rows\); its IDs are not the task's own"):
        check_conditions(trainer.decoder, Ids(trainer.scheme.config), trainer.task)


def test_todays_model_options_and_a_new_one_at_its_default_are_allowed():
    sizes = {"layers": 1, "head_dim": 4, "feed_forward": 8, "dropout": 0.1, "embedding_std": 1.0, "init_gain": 2.0}
    kinds = {"activation": "relu", "norm": "layer", "norm_at": "both"}
    trainer = trainer_for(**LOCAL | {"model": sizes | kinds | {"scale_scores": False, "qk_norm": True, "bias": True}})
    trainer.decoder.config = LaterConfig(**trainer.decoder.config.model_dump())
    assert check_conditions(trainer.decoder, trainer.scheme, trainer.task).window == WINDOW
