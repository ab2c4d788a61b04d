"""What is run on the GPU machine, the most valuable first. Each part is a script of benchmarks/."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    name: str
    seconds: float  # its time limit; not measured on a GPU, and so generous
    command: str  # {kit} and {scratch} stand for folders, and --json is added
    takes_layers: bool = True
    needs: str = "torch"  # a package without which the part is left out


_SPEED = "train_throughput.py --steps=2 batch_rows=48"
_PROFILE = "train_throughput.py --steps=1 batch_rows=8 --profile={scratch}"
_CHECK = "check_gpu.py --no-benchmark"
_PAPERS = "train_papers.py --model={kit}/model --data={kit}/dataset --scratch={scratch}"
_ENGINE = "--only=transformer_engine-bf16 --only=transformer_engine-fp8"

PARTS = (
    Part("check-bf16", 160, f"{_CHECK} --only=torch-bf16", takes_layers=False),
    Part("speed-bf16", 130, f"{_SPEED} --only=torch-bf16"),
    Part("speed-transformers", 150, f"{_SPEED} --only=transformers-compiled"),
    Part("check-fp8", 200, f"{_CHECK} --only=torch-fp8 --only=torch-fp8-output", takes_layers=False),
    Part("speed-fp8", 200, f"{_SPEED} --only=torch-fp8 --only=torch-fp8-output"),
    Part("profile", 160, f"{_PROFILE} --only=torch-bf16 --only=torch-fp8-output"),
    Part("papers-bf16", 400, f"{_PAPERS} precision=bf16"),
    Part("papers-fp8", 400, f"{_PAPERS} precision=fp8"),
    Part("check-engine", 150, f"{_CHECK} {_ENGINE}", takes_layers=False, needs="transformer_engine"),
    Part("speed-engine", 120, f"{_SPEED} {_ENGINE}", needs="transformer_engine"),
    Part("speed-phi", 150, f"{_SPEED} --model=phi-3.5-mini --only=torch-bf16 --only=torch-fp8"),
    Part("speed-other-peers", 200, f"{_SPEED} --only=transformers --only=megatron-core"),
)
PART_NAMES = [part.name for part in PARTS]
