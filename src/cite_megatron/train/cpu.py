"""Lets unmodified megatron-core run on CPU. Nothing here is used on a GPU.

megatron asks for CUDA by name in a few dozen places, though its arithmetic is plain torch. While a model is
alive, megatron's modules, and no others, see a `torch` whose CUDA device is the CPU.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from megatron.core.tensor_parallel import random

_CPU = torch.device("cpu")


class _Amended:
    """A module with a few names replaced."""

    def __init__(self, module: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@contextmanager
def megatron_on_cpu() -> Iterator[None]:
    cuda = _Amended(
        torch.cuda,
        current_device=lambda: _CPU,
        synchronize=_nothing,
        current_stream=_nothing,
        # No model here has dropout, so megatron's random streams are never drawn from.
        manual_seed=_nothing,
        get_rng_state=lambda *_, **__: torch.get_rng_state(),
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in ("tensor", "empty", "zeros", "ones")}
    amended = _Amended(torch, cuda=cuda, **factories)
    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("megatron.") and vars(module).get("torch") is torch:
                patches.enter_context(patch.object(module, "torch", amended))
        patches.enter_context(patch.object(random, "_get_cuda_rng_state", cuda.get_rng_state))
        patches.enter_context(patch.object(random, "_set_cuda_rng_state", _nothing))
        yield


@contextmanager
def tensors_pass_for_cuda() -> Iterator[None]:
    """For building a model and its optimizer only, since these are methods of every tensor."""
    type_of = torch.Tensor.type

    def cuda_type_of(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        result = type_of(tensor, *arguments, **options)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    with patch.multiple(torch.Tensor, type=cuda_type_of, cuda=lambda tensor, *_, **__: tensor):
        yield


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*arguments: Any, device: Any = None, **options: Any) -> torch.Tensor:
        return factory(*arguments, device=_CPU if device == "cuda" else device, **options)

    return make


def _nothing(*_: Any, **__: Any) -> None:
    pass
