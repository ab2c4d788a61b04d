"""An export is the model that was trained: its weights, its tokenizer, its base and what it has read."""

import base64
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from pytest import approx
from transformers import AutoModelForCausalLM, AutoTokenizer

from cite_megatron.cli.app import main
from cite_megatron.errors import DivergedError, InputError
from cite_megatron.export import huggingface as hf_export
from cite_megatron.export.stage import export_model
from cite_megatron.folders.cache import trim_cache
from cite_megatron.folders.results import read_manifest
from cite_megatron.plan.rows import PackedRows
from cite_megatron.reading import BLENDED, Reading
from cite_megatron.train.loop import train_model
from tests.made_readers import COUNT, QUIET, build, papers_in
from tests.train import work
from tests.train.conftest import write_dataset
from tests.train.oracles import curve, reference_model, stored_tensors, summed_loss, unpacked
from tests.train.tiny import write_tiny_model
from tests.train.work import planned

IDS = torch.arange(5, 300, 7)[None]


@pytest.fixture(scope="module")
def bf16_base(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("bf16"), dtype="bfloat16")


@pytest.fixture(scope="module")
def short_run(bf16_base, configure, tmp_path_factory):
    train_model(config := configure(tmp_path_factory.mktemp("short") / "run", model=bf16_base, lr=None))
    return config


@torch.no_grad()
def heldout_loss(config, model):
    rows = PackedRows(planned(config).dataset, "aware", heldout=True, vocabulary=389)
    samples = [sample for number in range(len(rows)) for sample in unpacked(rows[number])]
    return float(sum(summed_loss(model, each) for each in samples)) / sum(len(each) - 1 for each in samples)


@pytest.mark.parametrize("lora", [{}, {"rank": 2}], ids=["all weights", "merged adapters"])
def test_a_change_that_bf16_would_lose_is_kept(lora, short_run, tmp_path):
    config = replace(short_run, lora=lora, output=str(tmp_path / "run")) if lora else short_run
    train_model(config)
    start, end = curve(config, "heldout_loss")
    model = AutoModelForCausalLM.from_pretrained(export_model(config.output, tmp_path / "model"))
    assert model.dtype == torch.float32
    assert (start - heldout_loss(config, model)) / (start - end) == approx(1, abs=0.02)


def test_a_change_that_bf16_holds_is_exported_in_bf16(short_run, tmp_path):
    train_model(config := replace(short_run, lr=0.01, output=str(tmp_path / "run")))
    start, end = curve(config, "heldout_loss")
    output = export_model(config.output, tmp_path / "model")
    assert AutoModelForCausalLM.from_pretrained(output).dtype == torch.bfloat16
    assert (start - heldout_loss(config, reference_model(output))) / (start - end) == approx(1, abs=0.05)

    (tmp_path / "run/start/base_sample.safetensors").unlink()  # as in a run of an earlier release
    assert read_manifest(export_model(config.output, output))["dtype"] == "bfloat16"
    unknown_base = export_model(config.output, output, base=tmp_path)
    assert read_manifest(unknown_base)["dtype"] == "float32"


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("Float16", torch.float16)])
def test_the_type_can_be_chosen(name, dtype, short_run, tmp_path):
    with pytest.raises(SystemExit, match="0"):
        main(["export", short_run.output, "--dtype", name, "--output", str(tmp_path / "model")])
    exact = stored_tensors(export_model(short_run.output, tmp_path / "exact"))
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict()
    assert all(loaded[key].dtype == dtype and loaded[key].equal(exact[key].to(dtype)) for key in exact)


def test_weights_that_overflow_the_chosen_type_are_not_exported(configure, tmp_path):
    train_model(configure(tmp_path / "run", steps=1, lr=3e5, heldout_rows=0, label_trials=0))
    with pytest.raises(DivergedError, match="is not finite in float16"):
        export_model(tmp_path / "run", tmp_path / "model", dtype="float16")
    assert not (tmp_path / "model").exists()


def test_an_export_that_lacks_a_tensor_or_gives_other_ids_is_not_kept(short_run, tmp_path, monkeypatch):
    write = hf_export.write_safetensors
    faults = {
        "missing keys": ("write_safetensors", lambda file, each: write(file, dict([*each.items()][:-1]))),
        "other ids": ("token_ids", lambda tokenizer: tokenizer.encode("Another text.")),
    }
    for words, fault in faults.items():
        with monkeypatch.context() as patch, pytest.raises(InputError, match=f"its own check.*{words}"):
            patch.setattr(hf_export, *fault)
            export_model(short_run.output, tmp_path / "model")
        assert not (tmp_path / "model").exists()


def test_a_tekken_vocabulary_goes_along(configure, tmp_path):
    base = write_tiny_model(tmp_path / "base", "mistral")
    for file in [*base.glob("tokenizer*"), *base.glob("chat_template*")]:
        file.unlink()
    pieces = [*(bytes([byte]) for byte in range(256)), b"in", b"ein"]
    controls = ["<unk>", "<s>", "</s>"]
    sizes = {"default_vocab_size": len(pieces) + 3, "default_num_special_tokens": 3}
    tekken = {
        "config": {"pattern": r"\S+|\s+", "num_vocab_tokens": len(pieces), "version": "v7", **sizes},
        "vocab": [{"rank": n, "token_bytes": base64.b64encode(p).decode()} for n, p in enumerate(pieces)],
        "special_tokens": [{"rank": n, "token_str": s, "is_control": True} for n, s in enumerate(controls)],
    }
    (base / "tekken.json").write_text(json.dumps(tekken))
    data = write_dataset(tmp_path / "data", base, [[5, 6, 7, 2]])
    train_model(configure(tmp_path / "run", model=base, data=data, steps=0))
    output = export_model(tmp_path / "run", tmp_path / "model")
    ours, theirs = (AutoTokenizer.from_pretrained(folder).encode("a protein") for folder in (output, base))
    assert ours == theirs and len(ours) < len("a protein")


def test_an_adapter_beside_the_weights_is_refused(models, short_run, configure, tmp_path):
    base, output = shutil.copytree(models["llama"], tmp_path / "base"), tmp_path / "model"
    adapted = get_peft_model(reference_model(base), LoraConfig(r=1, target_modules=["v_proj"]))
    for folder in (base, export_model(short_run.output, output)):
        adapted.save_pretrained(folder)
    with pytest.raises(InputError, match="holds a PEFT adapter"):
        train_model(configure(tmp_path / "run", model=base))
    with pytest.raises(InputError, match="holds an adapter"):
        export_model(short_run.output, output)


def test_a_lora_run_keeps_a_base_that_only_the_cache_had(short_run, ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("CITE_MEGATRON_CACHE", str(tmp_path / "cache"))
    first, run = shutil.copytree(short_run.output, tmp_path / "first"), tmp_path / "run"
    config = replace(short_run, model=str(first), output=str(run), steps=2, lr=0.01, lora={"rank": 2})
    train_model(config)
    trim_cache(tmp_path / "cache", 0)
    train_model(config := replace(config, steps=3))
    expected = reference_model(export_model(run, tmp_path / "before"))
    assert heldout_loss(config, expected) == approx(curve(config, "heldout_loss")[-1], abs=1e-5)

    trim_cache(tmp_path / "cache", 0)
    shutil.rmtree(first)
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    merged = reference_model(export_model(run, tmp_path / "merged"))
    adapted = AutoPeftModelForCausalLM.from_pretrained(export_model(run, tmp_path / "lora", format="adapter"))
    for model in (merged, adapted):
        assert (model(IDS).logits - expected(IDS).logits).abs().max() < 1e-4
    assert len(Reading.of_model(adapted.name_or_path).stages) == 1

    arguments = [["export", str(run), "--adapter", "--output", str(tmp_path / "full")]]
    (outcome,) = ranks.attempt(1, work.with_full_disk, work.error_line, arguments, 4000)
    assert str(outcome.error).startswith("error: ") and "adapter_model.safetensors" in str(outcome.error)
    assert not (tmp_path / "full").exists()


def test_every_export_tells_of_all_runs_and_blends(models, configure, tmp_path):
    base, general = models["llama"], tmp_path / "general.jsonl"
    general.write_text(json.dumps({"text": "These results show that protein levels rose."}) + "\n")
    first, second = (build(tmp_path / str(n), base, pairs=3, heldout_pairs=0, seed=n) for n in (1, 2))
    blend = [{"data": str(general), "weight": 0.5}]
    train_model(configure(tmp_path / "first", data=first.path, blend=blend, **QUIET))
    later = {"model": tmp_path / "first", "data": second.path, "lora": {"rank": 1}}
    train_model(configure(tmp_path / "second", **later, **QUIET))
    assert papers_in(first) - papers_in(second)

    ids = [str(n) for n in range(1, COUNT + 1)]
    for format in ("hf", "adapter"):
        output = export_model(tmp_path / "second", tmp_path / format, format=format)
        reading = Reading.read(output, read_manifest(output))
        read = {id for id, has_read in zip(ids, reading.has_read_ids(ids), strict=True) if has_read}
        assert read == papers_in(first) | papers_in(second) and reading.unknown == (BLENDED,)
        assert [stage["blend"] for stage in reading.stages] == [["general"], []]


def test_a_hub_revision_is_pinned_and_recorded(configure, tmp_path, monkeypatch):
    old, new, names = "a" * 40, "b" * 40, {}
    for seed, commit in enumerate((old, new)):
        write_tiny_model(tmp_path / commit, seed=seed)

    def snapshot_download(repository, revision=None, **_):
        assert repository == "lab/model"
        return str(tmp_path / names.get(revision or "main", revision))

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    names |= {"main": old, "v1": old}
    train_model(early := configure(tmp_path / "early", model="lab/model", steps=1, lora={"rank": 1}))
    names["main"] = new
    train_model(replace(early, steps=2))
    for name, model in {"pinned": "lab/model@v1", "late": "lab/model"}.items():
        train_model(replace(early, model=model, output=str(tmp_path / name)))

    assert curve(early)[0] == curve(replace(early, output=str(tmp_path / "pinned")))[0]
    for name, commit in {"early": old, "pinned": old, "late": new}.items():
        output = export_model(tmp_path / name, tmp_path / f"{name}-model")
        assert read_manifest(output)["base_revision"] == commit in (output / "README.md").read_text()
        frozen = (stored_tensors(folder)["model.norm.weight"] for folder in (output, tmp_path / commit))
        assert torch.equal(*frozen)
    adapter = Path(export_model(early.output, tmp_path / "adapter", format="adapter"), "adapter_config.json")
    assert json.loads(adapter.read_text())["revision"] == old
