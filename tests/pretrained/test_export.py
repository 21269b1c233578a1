"""An extension in a config: `save_pretrained`, `lengthgen export`, and the settings of other engines."""

import html
import json
import shlex
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import lengthgen as lg
from lengthgen import devices
from lengthgen.pretrained import export
from lengthgen.pretrained.methods import ExtensionMethod
from lengthgen.probe.forecaster import StandInReader
from lengthgen.probe.report.results import ProbeResult
from lengthgen.standins.forecaster import StandInScores
from tests.support.commands import command, snapshot, wait_until
from tests.support.families import LENGTH
from tests.support.probes import random_document, run_probe, save_model
from tests.support.processes import Command
from tests.support.tiny_models import CHAT, LLAMA3, LONGROPE, TRAINED, tiny, tokens

OWN_YARN = {"rope_type": "yarn", "factor": 2.0, "attention_factor": 1.3, "beta_fast": 4.0, "rope_theta": 500.0}
X = tokens(LENGTH)


def reloaded_logits(model, folder):
    return getattr(transformers, type(model).__name__).from_pretrained(folder)(X).logits


@pytest.mark.parametrize(
    ("family", "options", "method"),
    [
        *(("gpt_neox", {}, method) for method in ("stock", "linear", "ntk", "dynamic", "yarn")),
        *((family, {}, "yarn") for family in ("mixtral", "phi3", "gemma3", "olmo3", "lfm2", "llava")),
        *(("gemma4_text", {}, method) for method in ("linear", "ntk")),
        *((family, {}, "window") for family in ("mistral", "mistral-sliding", "mixtral", "phi3", "qwen3")),
        ("qwen2", {"sliding_window": 40}, "window"),
        ("phi3", {"rope_parameters": LONGROPE, "max_position_embeddings": 2 * TRAINED}, "linear"),
        ("llama", {"rope_parameters": LLAMA3}, "yarn"),
        ("llama", {"rope_parameters": OWN_YARN}, "yarn"),
        ("llama", {"rope_parameters": OWN_YARN}, "dynamic"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}}, "ntk"),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_saving_keeps_what_a_config_can_hold(tmp_path, family, options, method):
    model = tiny(family, **options)
    stock, config = tiny(family, **options)(X).logits, model.config.to_dict()
    with lg.extend(model, method, length=LENGTH):
        model.save_pretrained(tmp_path)
        wanted = model(X).logits
    assert ((wanted - stock).abs().max() > 0.01) == (method != "stock")
    torch.testing.assert_close(reloaded_logits(model, tmp_path), wanted, atol=2e-4, rtol=0)
    assert model.config.to_dict() == config


@pytest.mark.parametrize(
    ("family", "method"),
    [("llama", "window"), ("qwen2", "window"), ("llama", "sinks"), ("gpt2", "truncate"), ("gemma4_text", "yarn")],
)
def test_saving_warns_otherwise_and_says_how_to_go_on(tmp_path, family, method):
    model = tiny(family)
    with lg.extend(model, method, length=LENGTH), pytest.warns(UserWarning, match="is not saved") as caught:
        model.save_pretrained(tmp_path)
        wanted = model(X).logits
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    eval(str(caught[0].message).partition(", call ")[2].rstrip("."), {"lg": lg, "model": model})
    torch.testing.assert_close(model(X).logits, wanted)


@pytest.mark.parametrize("rope", [LONGROPE, {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}])
def test_no_config_holds_a_window_under_a_rope_that_follows_the_length(tmp_path, rope):
    model = tiny("phi3" if rope is LONGROPE else "mistral", rope_parameters=rope, max_position_embeddings=2 * TRAINED)
    with lg.extend(model, "window", length=LENGTH, train_length=TRAINED), pytest.warns(UserWarning, match="not saved"):
        model.save_pretrained(tmp_path)


def test_saving_an_adapter_warns(tmp_path):
    adapted = get_peft_model(tiny("llama"), LoraConfig(target_modules=["q_proj"]))
    with lg.extend(adapted, "yarn", length=LENGTH), pytest.warns(UserWarning, match="an adapter has no config"):
        adapted.save_pretrained(tmp_path)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), "llama")


def run_export(model, method, out, *more):
    return command("export", model, method, *more, "--length", LENGTH, "--out", out, "--device", "cpu")


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        ("linear", "--rope-scaling linear --rope-freq-base 10000 --rope-scale 4"),
        ("dynamic", f"--rope-scaling none --rope-freq-base {10000 * 4 ** (16 / 14):.9g}"),
        (
            "yarn",
            "yarn --rope-freq-base 10000 --rope-scale 4 --yarn-orig-ctx 32 --yarn-beta-fast 32 --yarn-beta-slow 1",
        ),
    ],
)
def test_export_writes_a_whole_model_and_the_settings_of_other_engines(llama, tmp_path, method, flags):
    code, out, err = run_export(llama, method, folder := tmp_path / "my model's")
    assert (code, f"{flags}\n" in out, list(tmp_path.iterdir())) == (0, True, [folder]), out + err
    with lg.extend(tiny("llama"), method, length=LENGTH) as model:
        torch.testing.assert_close(reloaded_logits(model, folder), model(X).logits, atol=1e-4, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(folder).encode("ab") != []
    *words, overrides = shlex.split(next(line for line in out.splitlines() if "vllm serve" in line))
    assert words == ["vllm", "serve", str(folder), "--max-model-len", "128", "--hf-overrides"]
    assert json.loads(overrides).items() <= json.loads((folder / "config.json").read_text()).items()
    assert json.loads(overrides)["max_position_embeddings"] == LENGTH


def test_export_keeps_the_dtype_and_takes_options(tmp_path):
    save_model(tmp_path / "model", "llama", rope_parameters=LLAMA3)
    tiny("llama", rope_parameters=LLAMA3).bfloat16().save_pretrained(tmp_path / "model")
    code, out, err = run_export(tmp_path / "model", "linear", tmp_path / "out", "factor=8")
    assert (code, "No flags of llama.cpp" in out, "long_mscale" in out) == (0, True, True), out + err
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["dtype"], config["rope_parameters"]["long_factor"][0]) == ("bfloat16", 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_folder_with_other_logits_is_not_written(tmp_path, monkeypatch, dtype):
    save_model(tmp_path / "model", "llama")
    tiny("llama", initializer_range=0.1).to(dtype).save_pretrained(tmp_path / "model")
    monkeypatch.setattr(export, "config_changes", lambda *_: {})
    code, _, err = run_export(tmp_path / "model", "ntk", tmp_path / "out")
    assert (code, "Nothing was written" in err, list(tmp_path.iterdir())) == (1, True, [tmp_path / "model"])


def test_a_window_past_the_checks_reach_is_checked_too(tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", "qwen3")
    assert run_export(model, "window", tmp_path / "right", "size=5000").code == 0
    assert json.loads((tmp_path / "right/config.json").read_text())["sliding_window"] == 5000
    monkeypatch.setattr(export, "config_changes", lambda *_: {})
    assert run_export(model, "window", tmp_path / "wrong", "size=5000").code == 1


def test_a_multimodal_model_keeps_its_processor_and_its_template(tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", "gemma3")
    (model / "processor_config.json").write_text(processor := '{"image_seq_length": 4}')
    (model / "chat_template.json").write_text(json.dumps({"chat_template": CHAT}))
    (out := tmp_path / "out").mkdir()
    monkeypatch.chdir(out)
    assert run_export(model, "yarn", ".").code == 0
    assert Path("processor_config.json").read_text() == processor
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == CHAT


def test_a_method_that_changes_nothing_says_so(llama, tmp_path):
    assert (
        "changes nothing" in command("export", llama, "yarn", "--length", 16, "--out", tmp_path, "--device", "cpu").out
    )


@pytest.mark.usefixtures("blank_figures")
def test_a_probe_tells_an_export_from_its_original(tmp_path):
    model, asked = save_model(tmp_path / "model", "mistral"), ["--lengths", 64, "--quick", "--measure", "loss"]
    (text := tmp_path / "text.txt").write_text(random_document(0))
    assert run_probe(model, text, tmp_path / "probe", *asked, "--methods", "stock").code == 0
    command("export", model, "window", "size=8", "--length", 32, "--out", tmp_path / "out", "--device", "cpu")
    code, _, err = run_probe(tmp_path / "out", text, tmp_path / "probe", *asked, "--methods", "stock")
    assert (code, "a model with another sliding_window" in err) == (2, True), err


def test_export_overwrites_nothing(llama):
    before = snapshot(llama)
    assert (run_export(llama, "yarn", llama).code, snapshot(llama)) == (2, before)


@pytest.mark.usefixtures("blank_figures")
@pytest.mark.parametrize("own", [{}, {"rope_parameters": LLAMA3}])
def test_a_probe_names_yarn_by_the_scaling_under_it(tmp_path, own):
    """Folders hold scores of a ramp that ignored the model's own scaling. They lack the key, so are not reused."""
    model = save_model(tmp_path / "model", "llama", **own)
    text = tmp_path / "text.txt"
    text.write_text(random_document(0))
    run_probe(model, text, tmp_path / "probe", "--lengths", 64, "--quick", "--measure", "loss", "--methods", "yarn")
    stored = [path.read_text() for path in (tmp_path / "probe").rglob("*.json")]
    assert stored
    assert any('"on_top_of": "llama3"' in content for content in stored) == bool(own)


@pytest.mark.usefixtures("blank_figures")
@pytest.mark.parametrize(
    ("family", "options", "method", "servers"),
    [
        ("llama", {}, "yarn", "so vLLM and llama.cpp can run it."),
        ("mistral", {}, "window", "so vLLM can run it. No settings are known for llama.cpp."),
        ("llama", {}, "window", None),
        ("gemma4_text", {}, "yarn", None),
        ("deepseek_v3", {"rope_parameters": OWN_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}, "linear", None),
    ],
)
def test_a_probe_says_what_the_export_that_it_offers_will_be(tmp_path, monkeypatch, family, options, method, servers):
    model = save_model(tmp_path / "model", family, **options)
    (tmp_path / "text.txt").write_text(random_document(0))
    monkeypatch.setattr(ProbeResult, "_choose", lambda _: method)  # on a random model, the choice would be chance
    monkeypatch.setattr(ProbeResult, "falls_short", lambda *_: False)  # and so would this
    monkeypatch.chdir(tmp_path)
    asked = ["--lengths", LENGTH, "--quick", "--measure", "loss", "--methods", method]
    out = run_probe(model, tmp_path / "text.txt", tmp_path / "probe", *asked).out
    assert (servers or "Only transformers can.") in out
    export_words, *others = [shlex.split(line)[1:] for line in out.splitlines() if line.startswith("lengthgen ")]
    assert others == ([] if servers else [["adapt", str(model), "--length", str(LENGTH), "--out", "adapted"]])
    assert shlex.join(export_words) in html.unescape((tmp_path / "probe/report.html").read_text())
    tried = command(*export_words)
    assert tried.code == 0, tried.err
    assert ("vllm serve" in tried.out, "code of its own" in tried.out) == (bool(servers), not servers)


@pytest.mark.parametrize(("family", "method"), [("gpt2", "yarn"), ("gpt2", "sinks"), ("deepseek_v3", "self-extend")])
def test_a_method_that_does_not_apply_is_refused(tmp_path, family, method):
    code, _, err = run_export(save_model(tmp_path / "model", family), method, tmp_path / "out")
    assert (code, "cannot be applied" in err, (tmp_path / "out").exists()) == (2, True, False), err


def test_an_adapters_export_is_not_said_to_equal_the_original(llama, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(llama)
    get_peft_model(base, LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    code, out, err = run_export(tmp_path / "adapter", "yarn", tmp_path / "out")
    assert (code, "original" in out.replace("original_max", "").replace(str(tmp_path), "")) == (0, False), out + err


@pytest.mark.parametrize(("method", "served"), [("ntk", False), ("yarn", True)])
def test_vllm_is_offered_gpt_oss_only_under_yarn(tmp_path, method, served):
    model = save_model(tmp_path / "model", "gpt_oss", rope_parameters=OWN_YARN)
    code, out, err = run_export(model, method, tmp_path / "out")
    assert (code, "vllm serve" in out) == (0, served), out + err


def stall_before_the_check():
    def stall(*_):
        print("stalled", flush=True)
        time.sleep(120)

    export.Comparison.require_match = stall


def test_the_next_export_removes_what_a_killed_one_left(llama, tmp_path):
    parent = tmp_path / "models"
    arguments = ["export", llama, "yarn", "--length", LENGTH, "--out", parent / "first", "--device", "cpu"]
    first = Command(arguments, tmp_path / "log", prepare=stall_before_the_check)
    try:
        wait_until(lambda: "stalled" in first.output)
        (hidden,) = parent.iterdir()
        assert run_export(llama, "yarn", parent / "second").code == 0
        assert list(hidden.rglob("*.safetensors")), "a running export is left alone"
    finally:
        first.kill()
        first.wait()
    (parent / ".lengthgen-export-mine/model").mkdir(parents=True)
    assert run_export(llama, "yarn", parent / "third").code == 0
    assert sorted(path.name for path in parent.iterdir()) == [".lengthgen-export-mine", "second", "third"]


def test_the_card_keeps_the_terms_of_the_base_and_of_the_adapter(tmp_path):
    base = save_model(tmp_path / "base", "llama")
    (base / "README.md").write_text("---\nlicense: other\nlicense_name: strict\ntags: [x]\n---\nNo resale.")
    (base / "LICENSE").write_text("The base's terms.")
    adapter = tmp_path / "adapter"
    loaded = transformers.AutoModelForCausalLM.from_pretrained(base)
    get_peft_model(loaded, LoraConfig(target_modules=["q_proj"])).save_pretrained(adapter)
    (adapter / "LICENSE").write_text("The adapter's terms.")
    assert run_export(adapter, "yarn", tmp_path / "out").code == 0
    assert (tmp_path / "out/LICENSE").read_text() == "The base's terms.\n\nThe adapter's terms."
    assert "No resale." in (tmp_path / "out/SOURCE_README.md").read_text()
    card = (tmp_path / "out/README.md").read_text()
    assert card.startswith("---\nlibrary_name: transformers\nlicense: other\nlicense_name: strict\n---\n# adapter, ")
    assert str(tmp_path) not in card


def test_the_card_says_when_no_terms_were_found(llama, tmp_path):
    assert run_export(llama, "yarn", tmp_path).code == 0
    card = (tmp_path / "README.md").read_text()
    assert ("look up its terms" in card, "license:" in card) == (True, False)


@pytest.mark.parametrize(("family", "reason"), [("llama", "no codes fit in 32"), ("lfm2", "mix tokens outside")])
def test_a_model_without_a_forecast_is_exported_and_says_why(tmp_path, family, reason):
    code, out, _ = run_export(save_model(tmp_path / "model", family), "yarn", tmp_path / "out")
    last = out.splitlines()[-1]
    assert (code, last.startswith("No forecast of recall: "), reason in last) == (0, True, True), out


def test_a_forecast_that_would_not_fit_in_memory_is_not_begun(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "memory_of", lambda _: 1000)
    code, out, _ = run_export(llama, "yarn", tmp_path)
    assert (code, "No forecast of recall: its weights in 32 bits need" in out) == (0, True), out


@pytest.mark.parametrize(
    ("family", "length", "exported", "stock", "is_sent_on"),
    [
        ("llama", 2048, 0.75, 0.75, False),
        ("llama", 2048, 0.75, 1, True),
        ("llama", 2048, 0.25, 0.25, True),
        ("llama", 512, 0.25, 0.25, False),
        ("gpt2", 2048, 0.25, 1, False),
    ],
    ids=["as good", "worse", "as poor", "no longer", "no RoPE"],
)
def test_a_poor_forecast_points_to_adapt(tmp_path, monkeypatch, family, length, exported, stock, is_sent_on):
    method = "yarn" if family == "llama" else "truncate"

    def read(_, applied, at, count):
        is_stock = type(applied) is ExtensionMethod
        assert at == (512 if is_stock else length)
        return StandInScores(np.zeros(count), [n < 64 * (stock if is_stock else exported) for n in range(64)])

    monkeypatch.setattr(StandInReader, "read", lambda *arguments: read(*arguments[:4]))
    model = save_model(tmp_path / "my model", family, max_position_embeddings=512)
    code, out, err = command("export", model, method, "--length", length, "--out", tmp_path / "out", "--device", "cpu")
    assert code == 0, err
    assert f"Forecast, from short inputs alone: it recalls {exported:.0%} (" in out
    assert f"in {length:,} tokens. The stock model's forecast is {stock:.0%} at 512." in out
    offered = [shlex.split(line) for line in out.splitlines() if "lengthgen adapt" in line]
    wanted = ["lengthgen", "adapt", str(model), "--length", "2048", "--out", "adapted"]
    assert offered == ([wanted] if is_sent_on else [])


@pytest.mark.parametrize(("family", "is_sent_on"), [("llama", True), ("mistral", False)])
def test_adapt_is_offered_within_the_claimed_length_unless_it_refuses(tmp_path, monkeypatch, family, is_sent_on):
    window = {"sliding_window": 64} if family == "mistral" else {}
    monkeypatch.setattr(StandInReader, "read", lambda *_: StandInScores(np.zeros(4), [False] * 64))
    model = save_model(tmp_path / "model", family, max_position_embeddings=2048, **window)
    code, out, err = command("export", model, "yarn", "--length", 2048, "--out", tmp_path / "out", "--device", "cpu")
    assert (code, "it recalls 0%" in out, "lengthgen adapt" in out) == (0, True, is_sent_on), out + err
