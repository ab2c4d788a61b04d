"""The examples in docs/, in a folder where the models are tiny and the papers are generated.

Every program is run, and every command and YAML example must pass the parser and the validator. The commands
of the pages in RUN are carried out too, at a small size.
"""

import contextlib
import functools
import hashlib
import json
import re
import shlex
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pandas as pd
import pytest
import typer
import yaml

import cite_megatron as cm
from cite_megatron import settings
from cite_megatron.cli.app import app
from cite_megatron.corpus.download import NLM
from cite_megatron.folders.results import FORMAT_VERSIONS
from cite_megatron.study.synthetic import write_synthetic_pubmed
from tests.evaluate.lm_eval_command import write_definitions
from tests.evaluate.made_tasks import write_task_data
from tests.train.tiny import write_tiny_model

REPOSITORY = Path(__file__).parent.parent
DOCS = REPOSITORY / "docs"
MODELS = ("HuggingFaceTB/SmolLM2-135M", "meta-llama/Llama-3.2-3B-Instruct")
RUN = ("evaluation.md", "scoring.md", "study.md", "evidence.md", "configuration.md")
SMALL = {
    "eval": ["--limit=1", "--task-data=data/tasks", "fewshot=0"],
    "finetune": ["--steps=1", "--limit=2", "--task-data=data/tasks"],
    # Whole studies run in tests/study and tests/test_readme.py.
    "study": ["--dry-run", "build.tokens=null", "build.pairs=24"],
}


def blocks(language):
    pages = sorted(DOCS.rglob("*.md"))
    found = ((page, re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)) for page in pages)
    return [(page.relative_to(DOCS).as_posix(), block) for page, each in found for block in each]


def commands():
    for page, block in blocks("bash"):
        for line in block.replace("\\\n", " ").splitlines():
            if found := re.search(r"(?:^(?:\w+=\S+ )*cite-megatron|-m cite_megatron) (.*)", line):
                yield page, shlex.split(found[1], comments=True)


def write_dated_papers(folder, count=300):
    """In the layout of the hep-th study's files. Each paper cites the six before it."""
    folder.mkdir()
    ids = [f"paper/{number}" for number in range(count)]
    years = [1992 + 12 * number // count for number in range(count)]
    abstracts = [f"We compute the spectrum of {id} and compare it with earlier results." for id in ids]
    papers = pd.DataFrame({"id": ids, "title": "A spectrum", "abstract": abstracts, "year": years})
    papers.to_json(folder / "papers.jsonl.gz", orient="records", lines=True)
    edges = [(id, cited) for at, id in enumerate(ids) for cited in ids[max(0, at - 6) : at]]
    pd.DataFrame(edges, columns=["citing", "referenced"]).to_csv(folder / "citations.csv.gz", index=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    shutil.copytree(REPOSITORY / "examples", folder / "examples")
    for model in MODELS:
        write_tiny_model(folder / model)
    write_synthetic_pubmed(folder / "data/pubmed", 500, words=20)
    write_dated_papers(folder / "data/hepth")
    write_task_data(folder / "data/tasks", 5)
    for name, target in {"corpus": "runs/corpus", "data/pairs": "../runs/dataset"}.items():
        (folder / name).symlink_to(target)
    with contextlib.chdir(folder):
        exec(next(block for page, block in blocks("python") if page == "api.md"), {})
    return folder


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The address of a server on this machine, which takes the place of NLM's."""
    (tmp_path / "baseline").mkdir()
    for name in ("baseline/pubmed26n0001.xml.gz", "baseline/pubmed26n0002.xml.gz"):
        (tmp_path / name).write_bytes(b"papers")
        (tmp_path / f"{name}.md5").write_text(hashlib.md5(b"papers").hexdigest())
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_api_pages_program_scores_a_model(folder):
    assert (
        json.loads((folder / "runs/scores/results.json").read_text())["tasks"]["heldout_pairs"]["count"] == 8
    )


@pytest.mark.parametrize(
    ("page", "program"), blocks("python")[1:], ids=[page for page, _ in blocks("python")[1:]]
)
def test_a_program_runs(page, program, folder, mirror):
    if "SLURMCluster" in program:
        pytest.skip("it would submit jobs")
    assert program.count("download(") == program.count(f'mirror="{NLM}"'), "it would reach the real server"
    with contextlib.chdir(folder):
        exec(program.replace(NLM, mirror), {})


def test_the_api_pages_programs_use_every_public_name():
    programs = "".join(block for page, block in blocks("python") if page == "api.md")
    assert set(re.findall(r"\bcm\.(\w+)", programs)) == set(cm.__all__)


def test_the_table_of_formats_has_todays_versions():
    rows = re.findall(r"^\| (`.*?) \| (\d+) \|", (DOCS / "formats.md").read_text(), re.MULTILINE)
    listed = {kind: int(version) for kinds, version in rows for kind in re.findall(r"`(.*?)`", kinds)}
    assert listed == FORMAT_VERSIONS


def test_every_command_has_real_flags_and_valid_settings(folder, monkeypatch):
    class Valid(Exception):
        pass

    def load_and_stop(*arguments):
        load_config(*arguments)
        raise Valid

    load_config, known = settings.load_config, typer.main.get_command(app).commands
    monkeypatch.setattr(settings, "load_config", load_and_stop)
    monkeypatch.chdir(folder)
    every = list(commands())
    assert len(every) > 25
    for _, (name, *words) in every:
        context = known[name].make_context(name, words)
        if name in ("build", "train", "finetune", "eval", "study"):
            with pytest.raises(Valid), context:
                known[name].invoke(context)


def test_every_yaml_example_is_valid_for_its_page(tmp_path):
    stages = {
        "training.md": (cm.TrainConfig, {"model": "m", "data": "d", "output": "o"}),
        "study.md": (cm.StudyConfig, {"model": "m", "output": "o", "inputs": "i", "build": {"pairs": 9}}),
    }
    for page, block in blocks("yaml"):
        kind, required = stages.get(page, (cm.BuildConfig, {"tokenizer": "m", "pairs": 9}))
        (file := tmp_path / page.replace("/", "-")).write_text(block)
        given = yaml.safe_load(block)
        cm.load_config(kind, file, flags={key: each for key, each in required.items() if key not in given})


def test_the_commands_of_these_pages_run(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("CITE_MEGATRON_CACHE", str(folder / "cache"))
    Path("tasks").mkdir()
    write_definitions(folder / "data/tasks", folder / "tasks", "my_")
    Path("tasks/my_medmcqa.yaml").rename("tasks/mine.yaml")
    Path("pairs.csv").write_text("first,second\n900000009,900000002\n")
    Path("queries.csv").write_text("id\n900000009\n")
    Path("general.jsonl").write_text('{"text": "Rivers run to the sea."}')
    Path("chats.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]}'
    )
    for seed in (0, 1):
        shutil.copytree("runs/scores", f"scores/seed{seed}")
    shutil.copytree(REPOSITORY / "tests/compatibility/stored/0.1/study", "runs/study")
    for page, (name, *words) in commands():
        if page in RUN and name != "download":
            words = [word.replace("paper,arc_easy,gsm8k,wikitext,", "") for word in words]  # on the hub
            if "aware=scores/seed0" in words:
                shutil.copytree("runs/scores", "scores/base", dirs_exist_ok=True)
            app([name, *words, *SMALL.get(name, ())], standalone_mode=False)
    assert "p_linked" in Path("scored.csv").read_text() and Path("report/report.html").is_file()
