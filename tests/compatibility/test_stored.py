"""Folders that earlier releases wrote must open whole, and be fit for further work."""

import gzip
import json
import shutil

import pytest
import torch
from lxml import etree
from safetensors.torch import load_file

import cite_megatron as cm
from cite_megatron.cli.app import app
from cite_megatron.corpus.store import Corpus
from cite_megatron.folders.results import FORMAT_VERSIONS, read_manifest
from cite_megatron.study.synthetic import write_synthetic_pubmed
from tests.compatibility.make_fixtures import STORED
from tests.study.studies import printed


@pytest.fixture(params=sorted(STORED.iterdir()), ids=lambda folder: folder.name)
def study(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return tmp_path / "stored" / "study"


def test_every_format_version_has_a_fixture():
    manifests = [json.loads(file.read_bytes()) for file in STORED.rglob("manifest.json")]
    # A download holds PubMed's own files, and a cache is made again when it does not fit.
    kept = {
        kind: newest for kind, newest in FORMAT_VERSIONS.items() if not kind.endswith(("download", "cache"))
    }
    expected = {(kind, version) for kind, newest in kept.items() for version in range(1, newest + 1)}
    assert {(each["kind"], each["format_version"]) for each in manifests} == expected


def test_the_corpus_holds_its_papers_and_takes_new_ones(study, tmp_path):
    [file] = study.parent.glob("papers/*.gz")
    articles = etree.fromstring(gzip.decompress(file.read_bytes()))
    texts = {each.findtext(".//PMID"): each.findtext(".//AbstractText") for each in articles}
    edges = {(each.findtext(".//PMID"), cited.text) for each in articles for cited in each.iter("ArticleId")}

    corpus = Corpus.open(study / "corpus")
    corpus.verify()
    papers = corpus.take(range(corpus.papers), ["id", "text"]).to_pydict()
    ids, bounds = papers["id"], corpus.offsets
    assert dict(zip(ids, papers["text"], strict=True)) == texts
    cited = (corpus.targets[bounds[node] : bounds[node + 1]] for node in range(corpus.papers))
    assert {(id, ids[other]) for id, others in zip(ids, cited, strict=True) for other in others} == edges

    file.unlink()
    update = write_synthetic_pubmed(tmp_path / "update", len(ids) + 10, papers_per_file=len(ids))[1]
    assert cm.ingest(update, study / "corpus")["papers"] == len(ids) + 10


def test_the_dataset_still_agrees_with_its_corpus(study):
    [dataset] = study.glob("datasets/*")
    assert cm.verify_dataset(dataset, study / "corpus", samples=None)


def test_the_checkpoint_exports_the_same_weights_and_resumes(study, tmp_path):
    [run], [weights] = study.glob("runs/*/"), study.glob("models/*/*.safetensors")
    exported = load_file(cm.export_model(run, tmp_path / "model") / weights.name)
    assert {name: tensor.tolist() for name, tensor in exported.items()} == {
        name: tensor.tolist() for name, tensor in load_file(weights).items()
    }

    earlier = (run / "metrics.jsonl").read_text()
    cm.train_model(cm.load_config(cm.TrainConfig, run / "config.yaml", ["steps=3"]))
    assert (run / "metrics.jsonl").read_text().startswith(earlier)
    assert read_manifest(run)["steps"] == 3


def test_the_scores_make_a_report(study, tmp_path):
    app(["report", str(study), "--output", str(tmp_path / "report")], standalone_mode=False)
    rows = (tmp_path / "report/scores.csv").read_text().splitlines()
    for result in read_manifest(study)["results"]:
        stored = json.loads((study / result["scores"] / "results.json").read_text())["tasks"]["heldout_pairs"]
        assert any(
            f",{result['arm']},heldout_pairs,{stored['count']},1,{stored['accuracy']}," in row for row in rows
        )


def weights_in(folder):
    return {name: tensor.tolist() for name, tensor in load_file(*folder.glob("*.safetensors")).items()}


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """Release 0.1 had no LoRA, and no export for other tools."""
    monkeypatch.chdir(shutil.copytree(STORED / "0.2", tmp_path / "stored"))
    return tmp_path / "stored"


def test_an_unfinished_run_goes_on_with_the_batch_that_it_began_with(runs):
    [dataset] = runs.glob("study/datasets/*")
    earlier = (runs / "unfinished/metrics.jsonl").read_text()
    cm.train_model(cm.TrainConfig(model="base", data=dataset, output="unfinished", steps=2, log_to=[]))
    assert (runs / "unfinished/metrics.jsonl").read_text().startswith(earlier)
    manifest = read_manifest(runs / "unfinished")
    assert (manifest["steps"], manifest["settings"]["batch_rows"]) == (2, 256)
    assert weights_in(cm.export_model("unfinished", "model")) != weights_in(runs / "base")


def test_a_lora_run_exports_the_same_adapter_merges_it_and_resumes(runs):
    adapter = weights_in(runs / "adapter")
    assert weights_in(cm.export_model("lora", "adapter", format="adapter")) == adapter

    name = "model.layers.0.self_attn.v_proj"
    down, up = (torch.tensor(adapter[f"base_model.model.{name}.lora_{part}.weight"]) for part in "AB")
    base, merged = (
        torch.tensor(weights_in(each)[f"{name}.weight"])
        for each in (runs / "base", cm.export_model("lora", "model"))
    )
    assert up.any()
    torch.testing.assert_close(merged, base + 2 * up @ down, rtol=0, atol=1e-7)

    cm.train_model(cm.load_config(cm.TrainConfig, "lora/config.yaml", ["steps=3", "lr=null"]))
    assert (read_manifest(runs / "lora")["steps"], read_manifest(runs / "lora")["settings"]["lr"]) == (
        3,
        2e-5,
    )


def test_a_megatron_export_is_written_again_with_the_same_tensors(runs):
    def tensors():
        return {file.name: file.read_bytes() for file in runs.glob("megatron/**/*.distcp")}

    before = tensors()
    cm.export_model(*runs.glob("study/runs/*/"), "megatron", format="megatron")
    assert before and tensors() == before


@pytest.mark.parametrize("name", ["unfinished", "lora", "study"])
def test_show_describes_it(name, runs, capsys):
    assert json.loads(printed(capsys, "show", name, "--json"))["finished"] == (name != "unfinished")
