"""Runs the commands of the README as they are written.

They run in a scratch folder in which the model's name is a tiny model's folder, and data/pubmed holds
generated papers. The install itself is left out: tools/test.sh has just done it, to run these tests.
"""

import csv
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from scipy.stats import binomtest

from cite_megatron.study.synthetic import write_synthetic_pubmed
from tests.train.tiny import write_tiny_model

REPOSITORY = Path(__file__).parent.parent


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)


def write_script(file, body):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/bin/sh\n{body}\n")
    file.chmod(0o755)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(REPOSITORY / "examples", folder / "examples")
    write_tiny_model(folder / "HuggingFaceTB/SmolLM2-135M")
    write_synthetic_pubmed(folder / "data/pubmed", 500, words=20)
    write_script(folder / "tools/install.sh", "")
    write_script(folder / ".venv/bin/cite-megatron", f'exec "{sys.executable}" -m cite_megatron "$@"')
    write_script(folder / ".venv/bin/activate", f'PATH="{folder}/.venv/bin:$PATH"')
    return folder


def run(command, folder):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_the_readmes_commands_run(checkout):
    quickstart, tests, own_papers = blocks("README.md", "bash")
    assert tests.split()[0] in (REPOSITORY / ".ci/run").read_text().split()

    first = run(["bash", "-ec", quickstart], checkout)
    assert "warning" not in (first.stdout + first.stderr).lower()
    assert len(first.stdout.splitlines()) < 20 and "loss" not in first.stderr
    assert all(arm in first.stdout for arm in ("base", "unaware", "shuffled"))
    assert (checkout / first.stdout.split()[-1]).samefile(checkout / "runs/quickstart/report/report.html")
    with (checkout / "runs/quickstart/report/scores.csv").open() as stream:
        shares = {(row["arm"], row["measure"]): float(row["value"]) for row in csv.DictReader(stream)}
    right = {arm: round(40 * shares[arm, "planted_inferred"]) for arm, _ in shares}
    learned = {
        arm: binomtest(n, 40, 1 / 40, alternative="greater").pvalue < 0.001 for arm, n in right.items()
    }
    assert learned == {"base": False, "unaware": False, "aware": True, "shuffled": False}, right
    assert all(shares[arm, "planted_stated"] > 0.9 for arm in right if arm != "base")  # so each did learn

    assert "Held-out pairs" in run(["bash", "-ec", own_papers], checkout).stdout


def test_the_paths_in_the_contributors_pages_exist():
    text = (REPOSITORY / "docs/architecture.md").read_text() + (REPOSITORY / "CONTRIBUTING.md").read_text()
    paths = set(re.findall(r"`([\w/]+(?:/|\.(?:py|cpp|sh)))`", text))
    roots = (REPOSITORY, REPOSITORY / "src/cite_megatron")
    assert {path for path in paths if not any((root / path).exists() for root in roots)} == set()
    assert {f"{folder.name}/" for folder in roots[1].glob("[!_]*/")} <= paths


def test_links_in_the_manual_lead_somewhere():
    for page in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name}: {path}#{anchor}"
