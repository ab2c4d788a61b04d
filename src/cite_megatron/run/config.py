"""The settings of a training run. docs/training.md explains each key."""

import bisect
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar

from cite_megatron.dataset.arms import AWARE
from cite_megatron.errors import SettingsError
from cite_megatron.settings import Count, NotNegative, Positive, PositiveCount, Range, Settings, Share

_Beta = Annotated[float, Range(0, below=1)]
TrainedShare = Annotated[float, Range(above=0, most=1)]

LORA_LR = 2e-4


@dataclass(frozen=True)
class Blend(Settings):
    """General text to mix in, and its share of all rows."""

    data: str  # JSON Lines or Parquet, or the prefix of a Megatron .bin/.idx pair
    weight: float
    column: str | None = None  # by default `messages` if the source has it, and else `text`


@dataclass(frozen=True, kw_only=True)
class Lora(Settings):
    """Trains low-rank adapters in place of the weights, if `rank` is above 0."""

    rank: Annotated[int, Range(0, 4096)] = 0
    alpha: Positive | None = None  # by default twice the rank
    targets: tuple[str, ...] = ()  # by default every linear module of a layer

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.rank and (self.alpha or self.targets):
            raise SettingsError("lora.alpha and lora.targets do nothing without lora.rank; set that too")

    def resolved(self) -> dict[str, Any] | None:
        if not self.rank:
            return None
        return {"rank": self.rank, "alpha": self.alpha or 2.0 * self.rank, "targets": sorted({*self.targets})}


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Settings):
    """How to train, apart from what to train on and where to write.

    A new setting decides the result unless `run_provenance` lists it as operational.
    """

    # The defaults: of the batch on a large dataset, and of the rate where all weights are trained.
    FULL_BATCH_ROWS: ClassVar[int] = 256  # a million tokens, in rows of 4,096
    FULL_LR: ClassVar[float] = 2e-5

    seed: Annotated[int, Range(0, 2**64 - 1)] = 0
    steps: Count | None = None
    epochs: Positive = 1.0
    batch_rows: PositiveCount | None = None
    blend: tuple[Blend, ...] = ()
    label_weight: Annotated[float, Range(0, 10_000)] = 1.0
    lora: Lora = field(default_factory=Lora)

    lr: Positive | None = None
    min_lr_share: Share = 0.1
    schedule: Literal["cosine", "wsd"] = "cosine"
    warmup_share: Share = 0.03
    wsd_decay_share: Share = 0.1
    weight_decay: NotNegative = 0.1
    adam_beta1: _Beta = 0.9
    adam_beta2: _Beta = 0.95
    adam_eps: Positive = 1e-8
    clip_norm: NotNegative = 1.0

    precision: Literal["auto", "fp32", "bf16", "fp8"] = "auto"
    fp8_recipe: Literal["tensorwise", "blockwise", "mxfp8"] = "tensorwise"
    fp8_output_layer: bool = False
    backend: Literal["auto", "torch", "transformer_engine", "transformers"] = "auto"
    attention: Literal["auto", "flash2", "flash3", "sdpa", "cudnn"] = "auto"
    compile: bool | None = None

    tensor_parallel: PositiveCount = 1
    pipeline_parallel: PositiveCount = 1
    sequence_parallel: bool = False
    distributed_optimizer: bool = True
    micro_rows: PositiveCount | None = None
    recompute_layers: Count | None = None
    offload: bool | None = None

    save_every: Count = 100
    keep_checkpoints: PositiveCount = 2
    save_in_background: bool = True
    checkpoint_moments: Literal["fp32", "bf16"] = "fp32"
    overwrite_checkpoint: bool = False
    keep_at: tuple[TrainedShare, ...] = ()  # shares of the steps, after which the weights are kept for good

    heldout_every: Count = 100
    heldout_rows: Count | None = None
    label_trials: Count | None = None
    log_to: tuple[Literal["tensorboard", "wandb"], ...] = ("tensorboard",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attention == "cudnn":  # that kernel is gone, and a stored run's config.yaml may name it
            object.__setattr__(self, "attention", "auto")
        weights = [source.weight for source in self.blend]
        if not (all(weight > 0 for weight in weights) and sum(weights) < 1):
            raise SettingsError(
                "blend: a weight is a share of all rows; each must be above 0, and their sum below 1"
            )

    def precision_on(self, gpu: bool) -> Literal["fp32", "bf16", "fp8"]:
        return ("bf16" if gpu else "fp32") if self.precision == "auto" else self.precision

    @property
    def step_rows(self) -> int:
        """`batch_rows`, or the default for a large dataset. `resolved` fits it to a given one."""
        return self.batch_rows or self.FULL_BATCH_ROWS

    @property
    def peak_lr(self) -> float:
        return self.lr or (LORA_LR if self.lora.rank else self.FULL_LR)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(TrainSettings):
    model: str
    data: str
    output: str
    arm: str = AWARE.name


if TYPE_CHECKING:
    from cite_megatron.dataset.store.reader import Dataset

Training = TypeVar("Training", bound=TrainSettings)

# With fewer updates, Adam's moments and the warm-up are most of a run.
_STEPS_IN_AN_EPOCH = 100


def default_batch_rows(rows: int, full: int = TrainSettings.FULL_BATCH_ROWS) -> int:
    """The full batch, halved until an epoch of so many rows has enough steps."""
    batch_rows = full
    while batch_rows > 1 and rows < batch_rows * _STEPS_IN_AN_EPOCH:
        batch_rows //= 2
    return batch_rows


def resolved(settings: Training, dataset: "Dataset") -> Training:
    """With `batch_rows` and `lr` filled in. The smallest arm decides, so that all arms get the same."""
    rows = min(arm["rows"] for arm in dataset.manifest["arms"].values())
    batch_rows = settings.batch_rows or default_batch_rows(rows, settings.FULL_BATCH_ROWS)
    return replace(settings, batch_rows=batch_rows, lr=settings.peak_lr)


def run_rows(settings: TrainSettings, arm_rows: int) -> int:
    """All that a run trains on, blended rows included."""
    if settings.steps is not None:
        return settings.steps * settings.step_rows
    shares, wanted = blend_shares(settings), max(1, round(settings.epochs * arm_rows))
    places = range(math.ceil(wanted / math.prod(1 - share for share in shares)) + 1)
    return bisect.bisect_left(places, wanted, key=lambda place: rows_left(shares, place))


def run_steps(settings: TrainSettings, arm_rows: int) -> int:
    return math.ceil(run_rows(settings, arm_rows) / settings.step_rows)


def steps_at(shares: Iterable[float], steps: int) -> dict[int, float]:
    """The step nearest to each share of a run, in order and with that share. The last step is left out."""
    nearest = {max(1, round(share * steps)): share for share in sorted(shares)}
    return {step: share for step, share in nearest.items() if step < steps}


def blend_shares(settings: TrainSettings) -> list[Fraction]:
    """Each source takes its share of the places that those before it have left."""
    shares, left = [], Fraction(1)
    for source in settings.blend:
        weight = Fraction(str(source.weight))
        shares.append(weight / left)
        left -= weight
    return shares


def rows_left(shares: list[Fraction], places: int) -> int:
    """How many of the first `places` are not taken by sources with these shares."""
    for share in shares:
        places -= math.floor(places * share)
    return places
