"""Reads the public benchmarks, from their publishers' files or the hub, as lm-eval's tasks expect them.

Every question is checked, since lm-eval scores one with a label out of range as merely wrong.
"""

import re
import reprlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cite_megatron.errors import DownloadError, InputError, SettingsError
from cite_megatron.evaluate.config import PLANTED_TASKS
from cite_megatron.hub import hub_errors
from cite_megatron.tables.delimited import Table
from cite_megatron.tables.rows import Row, rows
from cite_megatron.tables.streams import open_streams

Doc = dict[str, Any]

LETTERS = ("A", "B", "C", "D")
# lm-eval names this repository, whose loading script `datasets` no longer runs. The archive holds the
# authors' own split files, which the script read.
PUBMEDQA_ARCHIVE = ("bigbio/pubmed_qa", "pqal.zip")


FOLDER_DEPTH = 6  # MedQA's archive is the deepest, with four levels of its own


class TaskFolder:
    """The files below one folder. Names match in any letter case, with or without `.gz`."""

    def __init__(self, root: Path) -> None:
        root = root.expanduser()
        if not root.is_dir():
            raise InputError(f"{root}: no such folder; task_data is the folder of the tasks' files")
        self.root = root
        found = (file for depth in range(FOLDER_DEPTH) for file in root.glob("*/" * depth + "*"))
        # Archives made on macOS hold a hidden twin of every file.
        self.files = sorted(file for file in found if file.is_file() and not file.name.startswith("."))

    def optional(self, name: str, under: str = "", beside: Path | None = None) -> Path | None:
        """The one file whose name fits the regular expression, in a folder whose name holds `under`."""
        fitting = {
            file.resolve(): file
            for file in self.files
            if re.fullmatch(rf"(?:{name})(\.gz)?", file.name.lower())
            and under in f"{self.root.absolute().name}/{file.parent.relative_to(self.root)}".lower()
            and beside in (None, file.parent)
        }
        files = list(fitting.values())
        # `gunzip --keep` leaves both.
        files = [file for file in files if not (file.suffix == ".gz" and file.with_suffix("") in files)]
        if len(files) > 1:
            raise InputError(f"{files[0]} and {files[1]} stand for the same split; keep only one")
        return files[0] if files else None

    def required(self, what: str, name: str, under: str = "", beside: Path | None = None) -> Path:
        file = self.optional(name, under, beside)
        if file is None:
            raise InputError(f"{self.root}: found no {what}; add it, or choose other tasks")
        return file


@dataclass(frozen=True)
class _Benchmark:
    stem: str  # the field that holds the question itself
    check: Callable[[Doc], Doc]
    hub: dict[str, str]
    hub_splits: tuple[str, str]  # the examples, and the questions that are scored


def read_split(task: str, task_data: str | None, *, training: bool) -> list[Doc]:
    """The questions that are scored or, with `training`, those that serve as examples."""
    source = _source(task)
    if task == "pubmedqa":
        records = _pubmedqa(_pubmedqa_folder(task_data), training)
    elif task in PLANTED_TASKS:
        records = _planted(task, task_data)
    elif task_data is None:
        records = _from_hub(task, source, training)
    elif task.startswith("mmlu_"):
        cells = _mmlu_rows(TaskFolder(Path(task_data)), task.removeprefix("mmlu_"), training)
        records = _converted(cells, _mmlu_question)
    else:
        reader = {"medmcqa": _medmcqa, "medqa_4options": _medqa, "medhop": _medhop}[task]
        records = reader(TaskFolder(Path(task_data)), training)
    docs = []
    for place, doc in _converted(records, source.check):
        if not training and not doc[source.stem].strip():
            raise InputError(f"{place}: the question is empty; fix it")
        docs.append(doc)
    if not docs:
        split = "training" if training else "test"
        raise InputError(f"{task_data or 'the hub'}: the {split} split of {task} is empty; replace it")
    return docs


def question_key(task: str, doc: Doc) -> str:
    """Equal for two copies of a question, whatever their spacing, letter case and order of choices."""
    return " ".join(doc[_source(task).stem].casefold().split())


def _source(task: str) -> _Benchmark:
    if task.startswith("mmlu_"):
        hub = {"path": "cais/mmlu", "name": task.removeprefix("mmlu_")}
        return _Benchmark("question", _check_mmlu, hub, ("dev", "test"))
    return _Benchmark("prompt", _check_planted, {}, ("", "")) if task in PLANTED_TASKS else _BENCHMARKS[task]


def _converted(records: Iterable[Row], convert: Callable[[Any], Doc]) -> Iterator[Row]:
    for place, record in records:
        try:
            if not isinstance(record, dict):
                raise ValueError("not a question; use the publisher's file")
            yield place, convert(record)
        except KeyError as error:
            raise InputError(f"{place}: has no {error.args[0]}; use the publisher's file") from None
        except ValueError as error:
            raise InputError(f"{place}: {error}") from None


def _text(value: Any, key: str) -> str:
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    if not isinstance(value, str) or value.encode(errors="replace").decode() != value:
        raise ValueError(f"{key} is {reprlib.repr(value)}, which is not text in UTF-8; fix it")
    return value


def _fields(doc: Doc, *keys: str) -> Doc:
    return {key: _text(doc[key], key) for key in keys}


def _texts(doc: Doc, key: str) -> list[str]:
    if not isinstance(doc[key], list) or not doc[key]:
        raise ValueError(f"{key} is not a list of texts; fix it")
    return [_text(item, key) for item in doc[key]]


def _position(value: Any, key: str, allowed: Iterable[Any]) -> int:
    spellings = [str(item).lower().removesuffix(".0") for item in allowed]
    if (spelling := str(value).strip().lower().removesuffix(".0")) not in spellings:
        raise ValueError(f"{key} is {reprlib.repr(value)}; it must be one of {', '.join(map(str, allowed))}")
    return spellings.index(spelling)


def _check_pubmedqa(doc: Doc) -> Doc:
    decisions = ("yes", "no", "maybe")
    decision = decisions[_position(doc["final_decision"], "final_decision", decisions)]
    texts = {**_fields(doc, "PMID", "QUESTION"), "CONTEXTS": _texts(doc, "CONTEXTS")}
    return {**texts, "final_decision": decision}


def _check_medmcqa(doc: Doc) -> Doc:
    texts = _fields(doc, "question", "opa", "opb", "opc", "opd")
    return {**texts, "cop": _position(doc["cop"], "cop", range(4))}


def _check_medqa(doc: Doc) -> Doc:
    texts = _fields(doc, "sent1", "ending0", "ending1", "ending2", "ending3")
    return {**texts, "label": _position(doc["label"], "label", range(4))}


def _check_mmlu(doc: Doc) -> Doc:
    answer = _position(doc["answer"], "answer", range(4))
    return {**_fields(doc, "question"), "choices": _texts(doc, "choices"), "answer": answer}


def _check_medhop(doc: Doc) -> Doc:
    candidates = _texts(doc, "candidates")
    answer = candidates[_position(doc["answer"], "answer", candidates)]
    if not all(candidate.strip() for candidate in candidates):
        raise ValueError("a candidate is empty; fix it")
    lists = {"supports": _texts(doc, "supports"), "candidates": candidates}
    return {**_fields(doc, "query"), **lists, "answer": answer}


def _check_planted(doc: Doc) -> Doc:
    choices = _texts(doc, "choices")
    return {
        **_fields(doc, "prompt"),
        "choices": choices,
        "answer": _position(doc["answer"], "answer", choices),
    }


_BENCHMARKS = {
    "pubmedqa": _Benchmark("QUESTION", _check_pubmedqa, {}, ("train", "test")),
    "medmcqa": _Benchmark(
        "question", _check_medmcqa, {"path": "openlifescienceai/medmcqa"}, ("train", "validation")
    ),
    "medqa_4options": _Benchmark(
        "sent1", _check_medqa, {"path": "GBaker/MedQA-USMLE-4-options-hf"}, ("train", "test")
    ),
    # This repository also has only a loading script; the hub keeps a Parquet copy on a branch.
    "medhop": _Benchmark(
        "query",
        _check_medhop,
        {"path": "bigbio/medhop", "revision": "refs/convert/parquet", "data_dir": "medhop_source"},
        ("train", "validation"),
    ),
}


def _pubmedqa_splits(folder: TaskFolder) -> tuple[Path, Path] | None:
    """Fold 0 and the test set, as the authors' script splits them."""
    train = folder.optional(r"train_set\.json", under="pqal_fold0")
    test = train and folder.optional(r"(pqal_)?test_set\.json", beside=train.parent.parent)
    return (train, test) if train and test else None


def _by_pmid(file: Path) -> dict[str, Any]:
    if len(found := list(rows(file))) != 1:
        raise InputError(f"{file}: expected one JSON object keyed by PMID; use the publisher's file")
    return found[0][1]


def _pubmedqa(folder: TaskFolder, training: bool) -> Iterator[Row]:
    if splits := _pubmedqa_splits(folder):
        file = splits[0 if training else 1]
        questions = _by_pmid(file)
        pmids = list(questions)
    else:
        file = folder.required("PubMedQA ori_pqal.json", r"ori_pqal\.json")
        questions = _by_pmid(file)
        official = folder.required("PubMedQA test_ground_truth.json", r"test_ground_truth\.json")
        test = _by_pmid(official)
        if absent := [pmid for pmid in test if pmid not in questions]:
            raise InputError(f"{file}: lacks PMID {absent[0]:.20} of {official.name}; replace it")
        pmids = [pmid for pmid in questions if pmid not in test] if training else list(test)
    for pmid in pmids:
        record = questions[pmid]
        yield f"{file}, PMID {pmid:.20}", {**record, "PMID": pmid} if isinstance(record, dict) else record


def _medmcqa(folder: TaskFolder, training: bool) -> Iterator[Row]:
    file = folder.required("dev.json in a folder named medmcqa", r"dev\.jsonl?", under="medmcqa")
    if training:
        file = folder.required(f"train.json beside {file}", r"train.*\.jsonl?", beside=file.parent)
    key = "cop (which counts from 1 in the publisher's files, and from 0 on the hub)"
    return _converted(rows(file), lambda doc: {**doc, "cop": _position(doc["cop"], key, "1234")})


def _medqa(folder: TaskFolder, training: bool) -> Iterator[Row]:
    def convert(doc: Doc) -> Doc:
        options = doc["options"]
        if not isinstance(options, dict) or sorted(options) != list(LETTERS):
            raise ValueError("options are not A, B, C and D; use the files in MedQA's folder US/4_options")
        endings = {f"ending{index}": options[letter] for index, letter in enumerate(LETTERS)}
        label = _position(doc["answer_idx"], "answer_idx", LETTERS)
        return {"sent1": _text(doc["question"], "question"), **endings, "label": label}

    file = folder.required("MedQA phrases_no_exclude_test.jsonl", r"phrases_no_exclude_test\.jsonl?")
    if training:
        what = f"phrases_no_exclude_train.jsonl beside {file}"
        file = folder.required(what, r"(phrases_no_exclude_)?train.*\.jsonl?", beside=file.parent)
    return _converted(rows(file), convert)


def _mmlu_question(row: Doc) -> Doc:
    cells = row["cells"]
    if all(cell.startswith(" ") for cell in cells[1:]) and len(cells) > 5:
        raise ValueError("has a space after each comma, which would be part of each choice; remove them")
    if len(cells) < 6 or any(cells[6:]) or not cells[5].strip():
        raise ValueError(
            "not the six cells of a question, four choices and a letter; remove the line if it is not "
            "a question, or name the columns in a header: question,A,B,C,D,answer"
        )
    return {"question": cells[0], "choices": cells[1:5], "answer": _position(cells[5], "answer", LETTERS)}


def _mmlu_rows(folder: TaskFolder, subject: str, training: bool) -> Iterator[Row]:
    name = f"{subject}_{'dev' if training else 'test'}.csv"
    file = folder.required(f"MMLU {name}", name)
    with closing(open_streams(file)) as streams:
        for stream in streams:
            # The publisher's files have no header, and some of their choices have a space at one end, which
            # lm-eval's prompts keep.
            table = Table(stream.file, stream.name, {"question", "answer"}.issubset, trim=False)
            columns = _mmlu_columns(file, table.header) if table.header else None
            for line, cells in table.rows():
                if "".join(cells).strip():
                    chosen = [cells[at] for at in columns] if columns else cells
                    yield table.place(line), {"cells": [re.sub(r"\r\n?", "\n", cell) for cell in chosen]}


def _mmlu_columns(file: Path, header: list[str]) -> list[int]:
    names = [re.sub("^(option|choice)", "", name) for name in header]
    wanted = ["question", "a", "b", "c", "d", "answer"]
    if any(names.count(name) != 1 for name in wanted):
        raise InputError(f"{file}: the header must name question, A, B, C, D and answer, each once")
    return [names.index(name) for name in wanted]


def _medhop(folder: TaskFolder, training: bool) -> Iterator[Row]:
    split = "train" if training else "dev"
    what = f"{split}.json in a folder named medhop"
    return rows(folder.required(what, rf"{split}\.jsonl?", under="medhop"))


def _planted(task: str, task_data: str | None) -> Iterator[Row]:
    if task_data is None:
        raise SettingsError(f"{task} is made by a study that has `planted`; give its folder as task_data")
    return rows(TaskFolder(Path(task_data)).required(f"{task}.jsonl", rf"{task}\.jsonl"))


def _pubmedqa_folder(task_data: str | None) -> TaskFolder:
    if task_data is not None:
        return TaskFolder(Path(task_data))
    import datasets
    import huggingface_hub

    with _from_the_hub("pubmedqa"):
        archive = huggingface_hub.hf_hub_download(*PUBMEDQA_ARCHIVE, repo_type="dataset")
        return TaskFolder(Path(datasets.DownloadManager().extract(archive)))


def _from_hub(task: str, source: _Benchmark, training: bool) -> Iterator[Row]:
    import datasets

    split = source.hub_splits[0 if training else 1]
    with _from_the_hub(task):
        docs = datasets.load_dataset(**source.hub, split=split).to_list()
    return ((f"{source.hub['path']}, {split} row {number}", doc) for number, doc in enumerate(docs))


@contextmanager
def _from_the_hub(task: str) -> Iterator[None]:
    from datasets.exceptions import DatasetsError

    what, advice = f"{task}: cannot be read from the Hugging Face hub", "give its files with --task-data"
    try:
        with hub_errors(what, advice):
            yield
    except DatasetsError as error:
        raise DownloadError(f"{what} ({type(error).__name__}); {advice}") from None
