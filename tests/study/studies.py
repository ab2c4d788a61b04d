"""Runs a study, and tells what it did."""

import json

from cite_megatron import StudyConfig, load_config, run_study
from cite_megatron.cli.app import app

STEP_FOLDERS = ("datasets", "runs", "models", "scores")


def steps_done(folder, study_file, *settings):
    """Runs the study in `folder`, and names the steps that it carried out."""

    def finished():
        manifests = [file for part in STEP_FOLDERS for file in folder.glob(f"{part}/*/manifest.json")]
        return {(file.parent, file.stat().st_mtime_ns) for file in manifests}

    before = finished()
    run_study(load_config(StudyConfig, study_file, settings, {"output": folder}))
    assert before <= finished()
    return {f"{path.parent.name}/{path.name.rpartition('-')[0]}" for path, _ in finished() - before}


def steps_of(*labels):
    return {f"{part}/{label}" for label in labels for part in ("runs", "models", "scores")}


def results(folder):
    return json.loads((folder / "manifest.json").read_text())["results"]


def start_of(folder, result):
    return json.loads((folder / result["run"] / "start/manifest.json").read_text())


def report_of(folder):
    return " ".join((folder / "report/report.md").read_text().replace("\\", "").split())


def printed(capsys, *words):
    app(list(map(str, words)), standalone_mode=False)
    return capsys.readouterr().out
