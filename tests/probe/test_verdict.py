"""A probe's verdict, on made-up losses and answers."""

from dataclasses import replace

import pytest

from lengthgen.probe.report import next_steps, page, verdict
from lengthgen.probe.report.choice import Standing, best
from lengthgen.probe.report.results import ProbeResult
from lengthgen.store.probe_folder import ExtensionRecord, ProbeFolder
from tests.support.pinned import STORED

LENGTHS, QUESTIONS = (16, 32, 64, 128), 40
BREAKS, HOLDS = [3.5, 3.0, 3.0, 7.0], [3.5, 3.0, 3.0, 3.0]
FORGETS, RECALLS = [1, 1, 1, 0], [1, 1, 1, 1]
EXPORT = "lengthgen export tiny-llama yarn factor=2.0 beta_fast=32.0 beta_slow=1.0 --length 128 --out extended"
ADAPT = "lengthgen adapt tiny-llama --length 128 --out adapted"


def findings_of(losses, recall=None, own=0):
    """Four passages a cell, whose differences are steady to within 0.001, and the share of questions that is right."""
    results = [
        {"measure": "loss", "method": name, "length": length, "loss": loss + passage + (-1) ** passage * length / 2**18}
        | {"bytes": 8, "positions": [], "targets": []}
        for name, row in losses.items()
        for length, loss in zip(LENGTHS, row, strict=True)
        for passage in range(4)
    ]
    results += [
        {"measure": "short" if length == 16 else "recall", "method": name, "length": length}
        | {
            "answers": [
                {"task": task, "label": f"{task}{n}", "score": float(n < share * count), "output": ""}
                for task, count in (("keys", QUESTIONS), ("questions", own))
                for n in range(count)
            ]
        }
        | {"step_seconds": 1, "cache_bytes": 1}
        for name, row in (recall or {}).items()
        for length, share in zip(LENGTHS, row, strict=True)
    ]
    stored = ProbeFolder(STORED / "probe-format-1").manifest()
    assert (stored.claimed, stored.trained, stored.reference) == (64, 64, 64)
    results = [result | {"memory": None, "seconds": 1, "device": "cpu"} for result in results]
    record = replace(stored, lengths=list(LENGTHS), short=16, shown=list(losses), results=results)
    return ProbeResult(record, STORED)


def verdict_on(losses, recall=None):
    return dict(verdict.sentences(findings_of(losses, recall)))


def test_a_method_that_was_cut_short_is_compared_on_its_own_passages_and_gets_no_interval():
    whole = findings_of({"stock": BREAKS, "truncate": HOLDS})
    kept = [result for result in whole.record.results if result["loss"] < 8.5]
    cut = ProbeResult(replace(whole.record, results=kept), STORED)
    assert cut.losses("stock", 128) == pytest.approx([7, 8], abs=0.001)
    assert verdict.signed(cut.gain("stock", 128)) == "-4.000"
    assert cut.standings["stock"].cost == pytest.approx(whole.standings["stock"].cost)
    assert dict(verdict.sentences(cut))["Stable"].endswith("the loss goes from 3.50 to 7.50.")
    (figure,) = page.loss_by_length(cut)
    assert figure.caption.endswith("At 128 tokens, stock has only the passages on which it collapsed.")


def test_the_verdict_follows_from_the_losses():
    base = {"stock": BREAKS, "truncate": HOLDS}
    said = verdict_on(base | {"yarn": [3.7, 3.2, 3.2, 3.1]})
    assert said["Stable"] == "Up to 64 tokens. At 128 the loss goes from 4.50 to 8.50."
    assert said["More context helps"].startswith("Up to 32 tokens: the step from 16 gains +0.500")
    assert said["Best method"].startswith("Nothing beats truncation")
    assert "rests on the loss alone" in said["Best method"]
    said = verdict_on(base | {"yarn": [3.7, 3.2, 3.2, 2.7]})
    assert (said["Best method"][:5], "+0.200" in said["Cost on short inputs"]) == ("yarn.", True)


@pytest.mark.parametrize(
    ("stock", "yarn", "start"),
    [
        ((HOLDS, RECALLS), ([3.5, 3.0, 3.0, 2.95], RECALLS), "No extension needed"),
        ((HOLDS, [0.5, 0.5, 0.5, 0.4]), (HOLDS, [0.575, 0.575, 0.575, 0.475]), "No clear need"),
        (
            (HOLDS, [1, 1, 1, 0.8]),
            (HOLDS, [1, 1, 1, 0.8]),
            "No clear need for an extension. The stock model recalls 80",
        ),
        ((HOLDS, FORGETS), (HOLDS, FORGETS), "Nothing works at 128"),
        ((BREAKS, FORGETS), ([3.5, 3.0, 3.0, 2.5], FORGETS), "Nothing works at 128"),
        ((HOLDS, [1, 1, 1, 0.1]), (HOLDS, [1, 1, 1, 0.1]), "No extension helps"),
        ((HOLDS, FORGETS), (HOLDS, RECALLS), "yarn."),
        ((BREAKS, FORGETS), ([3.5, 3.0, 3.0, 3.1], RECALLS), "yarn."),
        ((BREAKS, FORGETS), ([3.5, 3.0, 3.0, 3.5], RECALLS), "sinks."),
        ((BREAKS, FORGETS), ([4.0, 3.5, 3.5, 3.0], RECALLS), "sinks."),
        ((BREAKS, FORGETS), (HOLDS, [0.5, 0.5, 0.5, 0.5]), "sinks."),
    ],
    ids=[
        "all is well",
        "a lead by chance",
        "a fall by chance",
        "none recalls",
        "none recalls, though one is fluent",
        "all recall little",
        "only it recalls",
        "a little less fluent",
        "not fluent",
        "harms the loss",
        "harms recall",
    ],
)
def test_the_choice_weighs_loss_recall_and_harm(stock, yarn, start):
    forgets = [*stock[1][:3], 0]
    methods = {"stock": stock, "truncate": (HOLDS, forgets), "yarn": yarn, "sinks": ([3.5, 3.0, 3.0, 2.98], forgets)}
    findings = findings_of(*({name: both[part] for name, both in methods.items()} for part in (0, 1)))
    assert dict(verdict.sentences(findings))["Best method"].startswith(start)
    assert (next_steps.python_code(findings) == "") == start.startswith("No")


@pytest.mark.parametrize(("behind", "chosen"), [(8, "yarn"), (9, "rerope")])
def test_a_method_is_out_only_if_more_than_five_points_behind(behind, chosen):
    for right in range(behind, 161):  # of 160 answers, 8 are five points exactly
        assert best({"yarn": Standing(3.0, (right - behind) / 160), "rerope": Standing(3.1, right / 160)}) == chosen


def test_a_few_questions_of_the_users_do_not_hide_a_clear_lead():
    losses, recall = dict.fromkeys(("stock", "truncate", "yarn"), HOLDS), {"stock": FORGETS, "truncate": FORGETS}
    assert dict(verdict.sentences(findings_of(losses, recall | {"yarn": RECALLS}, own=4)))["Best method"][:5] == "yarn."
    falls = dict.fromkeys(losses, (1, 1, 1, 0.25))
    said = dict(verdict.sentences(findings_of(losses, falls, own=4)))["Best method"]
    assert "recalls 25% at 128 tokens, against 100% on short contexts, but it takes more questions" in said


@pytest.mark.parametrize("stock", [BREAKS, HOLDS])
def test_a_method_that_recalls_more_and_is_not_chosen_is_named(stock):
    losses = {"stock": stock, "truncate": HOLDS, "yarn": [3.5, 3.0, 3.0, 3.3]}
    said = verdict_on(losses, {"stock": FORGETS, "truncate": FORGETS, "yarn": RECALLS})["Best method"]
    assert said.endswith("yarn recalls 100% at 128 tokens, against 0%, but costs 0.30 nats more.")


@pytest.mark.parametrize(("loss", "words"), [(2.9, "it gains +0.100 (+0.100"), (3.1, "its loss is +0.100 (+0.100")])
def test_a_loss_above_truncations_is_not_called_a_gain(loss, words):
    losses = {"stock": BREAKS, "truncate": HOLDS, "yarn": [3.5, 3.0, 3.0, loss]}
    said = verdict_on(losses, {"stock": FORGETS, "truncate": FORGETS, "yarn": RECALLS})["Best method"]
    assert said.startswith(f"yarn. At 128 tokens {words}")


def test_a_method_that_was_judged_at_each_inputs_length_is_used_so():
    findings = findings_of({"stock": BREAKS, "truncate": HOLDS, "dynamic": [3.5, 3.0, 3.0, 2.0]})
    findings.record.methods["dynamic"] = ExtensionRecord({"factor": 1.0}, True, True, None)
    assert '"dynamic", length=inputs["input_ids"].shape[1] + 64, factor=1.0' in next_steps.python_code(findings)
    assert commands_after(findings) == [ADAPT]
    assert dict(verdict.sentences(findings))["In a server"].startswith("Neither vLLM nor llama.cpp runs dynamic as")


def commands_after(findings):
    return [line for line in next_steps.commands(findings).splitlines() if not line.startswith("#")]


@pytest.mark.parametrize(
    ("stock", "yarn", "servers", "wanted"),
    [
        (RECALLS, RECALLS, ["vLLM"], []),
        (FORGETS, FORGETS, ["vLLM"], [ADAPT]),
        ([1, 1, 1, 0.1], [1, 1, 1, 0.1], ["vLLM"], [ADAPT]),
        (FORGETS, RECALLS, ["vLLM"], [EXPORT]),
        (FORGETS, [1, 1, 1, 0.6], ["vLLM"], [EXPORT, ADAPT]),
        (FORGETS, RECALLS, [], [EXPORT, ADAPT]),
        (FORGETS, RECALLS, None, [EXPORT, ADAPT]),
    ],
    ids=["all is well", "nothing works", "nothing helps", "a server runs it", "poorly", "none does", "an old folder"],
)
def test_the_next_command_follows_from_the_choice(stock, yarn, servers, wanted):
    losses = dict.fromkeys(("stock", "truncate", "yarn"), HOLDS)
    findings = findings_of(losses, {"stock": stock, "truncate": FORGETS, "yarn": yarn})
    findings.record.methods["yarn"].servers = servers
    assert commands_after(findings) == wanted


@pytest.mark.parametrize(
    ("trained", "config", "template", "wanted"),
    [
        (4096, {}, True, ["lengthgen adapt tiny-llama --length 2048 --out adapted"]),
        (64, {}, False, ["lengthgen adapt tiny-llama --length 2048 --out adapted --no-template"]),
        (64, {"sliding_window": 2047}, True, []),
    ],
    ids=["within the claimed length", "without the template", "past every window"],
)
def test_adapt_is_offered_wherever_it_would_run(trained, config, template, wanted):
    record = findings_of(dict.fromkeys(("stock", "truncate"), HOLDS), {"stock": FORGETS}).record
    identity = replace(record.identity, config=config | {"rope_parameters": {"rope_theta": 100.0}})
    results = [result | {"length": 2048} if result["length"] == 128 else result for result in record.results]
    record = replace(record, identity=identity, results=results, lengths=[16, 32, 64, 2048], shown=["stock"])
    record = replace(record, trained=trained, claimed=trained, options=record.options | {"template": template})
    assert commands_after(ProbeResult(record, STORED)) == wanted


@pytest.mark.parametrize("config", [{}, {"rope_parameters": {"rope_theta": 100.0}}])
def test_only_a_model_with_rope_is_sent_to_adapt(config):
    findings = findings_of({"stock": BREAKS, "truncate": HOLDS})
    findings.record.identity = replace(findings.record.identity, config=config)
    export = "lengthgen export tiny-llama truncate size=64 first=0 --length 128 --out extended"
    assert commands_after(findings) == ([export, ADAPT] if config else [export])


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ([0.6, 0.6, 0.525, 0.5], "64 (32 to 128+)"),
        ([1, 1, 0.85, 0.2], "64 (32 to 64)"),
        ([1, 0.2, 1, 1], "16 (16 to 16)"),
    ],
)
def test_the_effective_length_keeps_85_percent_of_the_short_score(row, text):
    said = verdict_on({"stock": HOLDS, "yarn": HOLDS}, {"stock": row, "yarn": [0.1] * 4})["Effective length"]
    assert said == f"{text} tokens on the built-in tasks, by 40 questions. With yarn under 16 (under 16 to under 16)."


@pytest.mark.parametrize("losses", [[3.356, 3.362, 3.357, 3.357], [3.0, 3.05, 3.0, 3.0], [3.006, 3.004, 3.002, 3.0]])
def test_a_gain_that_is_noise_is_no_gain(losses):
    assert verdict_on({"stock": losses, "truncate": losses})["More context helps"].startswith("No step from 16 to 128")


@pytest.mark.parametrize(("noise", "start"), [(0.01, "Up to 32"), (1, "No step")])
def test_passages_that_agree_by_chance_show_no_gain(noise, start):
    record = findings_of({"stock": [3.05, 3.0, 3.0, 3.0]}).record
    for result in record.results:
        spread = noise if result["length"] == 16 else 0
        result["targets"] = [result["loss"] - spread, result["loss"] + spread] * 4
    assert dict(verdict.sentences(ProbeResult(record, STORED)))["More context helps"].startswith(start)
