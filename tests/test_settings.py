import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pytest
import yaml

from cite_megatron.errors import CiteMegatronError
from cite_megatron.settings import from_dict, load_config, to_dict


@dataclass(frozen=True)
class Inner:
    lr: float = 1.0
    steps: int | None = None


@dataclass(frozen=True)
class Outer:
    model: str
    tasks: tuple[str, ...] = ()
    train: Inner = field(default_factory=Inner)


def load(tmp_path, text, *overrides, **flags):
    (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(Outer, tmp_path / "c.yaml", overrides, flags)


def test_flags_beat_overrides_which_beat_the_file(tmp_path):
    config = load(tmp_path, "model: a\ntrain: {lr: 2e-5, steps: 1}", "train.steps=2", "model=b", model="c")
    assert config == Outer("c", (), Inner(2e-5, 2))


@pytest.mark.parametrize(
    "text",
    [
        "model: m\ntasks: [x]\ntrain: {lr: 1.0}",
        "\ufeffmodel: m\r\n\r\ntasks: x\r\ntrain:\r\n",
        "# title\nmodel: m\ntasks:\n  - x\ntrain:\n  lr: 1\n".encode("utf-16"),
    ],
)
def test_a_file_as_people_save_it(tmp_path, text):
    assert load(tmp_path, text) == Outer("m", ("x",), Inner())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: m\ntrain: {stpes: 3}", "unknown setting train.stpes; did you mean train.steps"),
        ("Model: m", "did you mean model"),
        ("model: m\ntrain: {steps: many}", "train.steps"),
        ("model: m\nmodel: n", "line 2.*model is given twice"),
        ("model: m\n\ttasks: x", "line 2"),
        ("tasks: x", "model is required"),
        ("- model", "key: value"),
        ("model: !!python/object/apply:os.getcwd []", "line 1: not valid YAML"),
        (b"model: \xff", "not valid YAML"),
        ("model: " + "[" * 5000, "not valid YAML"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_named_in_one_line(tmp_path, text, message):
    with pytest.raises(CiteMegatronError, match=f"c.yaml.*{message}") as error:
        load(tmp_path, text)
    assert "\n" not in str(error.value)


@dataclass(frozen=True)
class Typed:
    text: str | None = "unset"
    texts: tuple[str, ...] = ()
    count: int = 0
    rate: float = 0
    switch: bool | None = None
    choice: Literal["no", "8"] = "8"


@dataclass(frozen=True)
class Later:
    """As a study holds the settings of `build`."""

    typed: dict[str, Any]


def each_way(tmp_path, key, text, in_files=True):
    """Functions that read the one setting, as an argument and from a file, at once and by way of a study."""
    (tmp_path / "a.yaml").write_text(f"{key}: {text}\n")
    (tmp_path / "b.yaml").write_text(f"typed:\r\n  {key}: {text}\r\n")
    ways = [
        lambda: load_config(Typed, None, [f"{key}={text}"]),
        lambda: from_dict(Typed, load_config(Later, None, [f"typed.{key}={text}"]).typed),
        lambda: load_config(Typed, tmp_path / "a.yaml"),
        lambda: from_dict(Typed, load_config(Later, tmp_path / "b.yaml").typed),
    ]
    return ways if in_files else ways[:2]


@pytest.mark.parametrize(
    ("key", "text", "meant"),
    [
        *(
            ("text", text, text)
            for text in ("0100", "1:30", "no", "1e3", "1.10", "2024-13-01", "0x1F", "=", "C#")
        ),
        ("text", '"a\\nb #1"', "a\nb #1"),
        ("text", "null", None),
        ("texts", "[no, 010, 2024-01-01, '#']", ("no", "010", "2024-01-01", "#")),
        ("texts", "1.50", ("1.50",)),
        *(("count", text, 100) for text in ("0100", "1e2", "+100", "1_00", "100.0")),
        ("count", "9007199254740993e0", 2**53 + 1),
        *(("rate", text, 0.01) for text in ("1e-2", ".01", "00.01")),
        *(("switch", text, False) for text in ("no", "False", "OFF", "0")),
        *(("choice", text, text) for text in ("no", "8")),
    ],
)
def test_the_setting_s_type_decides_what_a_word_means(tmp_path, key, text, meant):
    found = [getattr(read(), key) for read in each_way(tmp_path, key, text)]
    assert found == [meant] * 4 and {type(each) for each in found} == {type(meant)}


@pytest.mark.parametrize(
    "text",
    [
        "Paper #1 cites paper #2.",
        "#1",
        "{title}",
        "{a} and {b}: c",
        "[cited]",
        "Label: yes",
        "&a b",
        "- b",
        " b ",
    ]
    + ['"A" cites "B"', "'tis", "'a' #b", "!x", "*", "|", "a\n\nb"],
)
def test_text_in_an_argument_is_taken_as_typed(tmp_path, text):
    assert [read().text for read in each_way(tmp_path, "text", text, in_files=False)] == [text] * 2


@pytest.mark.parametrize(
    ("key", "text"),
    [
        *(("count", text) for text in ("1:30", "0x10", "0o7", "1.5", "4.000", "1,000", "no", "1e9999", "")),
        *(("rate", text) for text in ("1:30", "0,5", ".inf", "nan", "1e999", "2024-01-01")),
        ("switch", "2"),
        ("choice", "08"),
        ("texts", "[a #1, b]"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, key, text):
    for read in each_way(tmp_path, key, text):
        with pytest.raises(CiteMegatronError, match=f"{key} is |not valid YAML"):
            read()


@pytest.mark.parametrize("text", ["Paper #1 cites paper #2.", "#2 cites #1", "7 #b"])
def test_a_comment_that_may_be_text_is_refused(tmp_path, text):
    for read in each_way(tmp_path, "text", text)[2:]:
        with pytest.raises(CiteMegatronError, match="text is .*`#.* may be a comment.*in quotes"):
            read()


def test_comments_aliases_and_merges_work(tmp_path):
    assert load(tmp_path, "model: m # why\ntrain: #fast\n  steps: 3 #few") == Outer("m", (), Inner(steps=3))
    (tmp_path / "c.yaml").write_text("typed: {a: &a {x: 1, y: true}, b: *a, c: {<<: *a, x: 2.5}}")
    assert to_dict(load_config(Later, tmp_path / "c.yaml", ["typed.b.y="]))["typed"] == {
        "a": {"x": 1, "y": True},
        "b": {"x": 1, "y": None},
        "c": {"x": 2.5, "y": True},
    }


def test_settings_that_were_saved_come_back_the_same(tmp_path):
    rng, pieces = (
        random.Random(0),
        ["0", "1", "e", ":", " ", "#", "no", "null", ".", "-", "'", "\n", "é", "_"],
    )
    for _ in range(300):
        texts = ["".join(rng.choices(pieces, k=rng.randrange(5))) for _ in range(3)]
        saved = Typed(
            texts[0], tuple(texts[1:]), rng.getrandbits(64), rng.random() * 10 ** rng.randint(-9, 20)
        )
        (tmp_path / "c.yaml").write_text(yaml.safe_dump(to_dict(saved)))
        assert load_config(Typed, tmp_path / "c.yaml") == saved


@pytest.mark.parametrize(
    ("key", "value"),
    [("count", True), ("rate", True), ("count", "3"), ("count", 1.5), ("text", 3), ("rate", float("nan"))],
)
def test_a_python_value_of_another_type_is_refused(key, value):
    with pytest.raises(CiteMegatronError, match=f"{key} is {value}; give"):
        from_dict(Typed, {key: value})


def test_python_values_are_stored_in_the_setting_s_type():
    given = {"text": Path("a"), "texts": ["b"], "count": np.float32(3), "rate": 2, "switch": 1}
    assert repr(from_dict(Typed, given)) == repr(Typed("a", ("b",), 3, 2.0, True))
