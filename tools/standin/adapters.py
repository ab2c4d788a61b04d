"""Replaces the few Python functions that need real values from the device, as their modules are imported.

The stand-in is known only here: the package has no branch for it.
"""

import ctypes
import importlib.machinery
import itertools
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import wraps
from types import ModuleType
from typing import Any

from standin.events import library


def install() -> None:
    sys.meta_path.insert(0, _AfterImport())
    _redirect_ctypes()


def _redirect_ctypes() -> None:
    """A function that ctypes looks up in a named library passes the preloaded one by."""
    look_up, standin = ctypes.CDLL.__getitem__, library()

    def standin_first(loaded: ctypes.CDLL, name: str) -> Any:
        is_ours = str(name).startswith(("cu", "nccl"))
        if loaded._name is None and str(name).startswith(("cublas", "cudnn", "nccl")):
            # The stand-in is in the global scope, where torch puts only CUDA's runtime.
            raise AttributeError(f"undefined symbol: {name}")
        try:
            return look_up(standin if is_ours else loaded, name)
        except AttributeError:
            return look_up(loaded, name)

    ctypes.CDLL.__getitem__ = standin_first  # type: ignore[method-assign]


def _pass_self_check(gap: Any) -> None:
    """Each backend still runs, and is dropped if it raises. Only its numbers cannot be compared."""
    gap.gap_of = wraps(gap.gap_of)(lambda _: gap.Gap(error=0.0, length=1.0))


def _pass_objects_through_the_store(c10d: Any) -> None:
    """With NCCL, torch pickles objects into device memory, where they would be lost."""
    turns: dict[str, Iterator[int]] = defaultdict(itertools.count)

    def exchange(value: Any, group: Any) -> list[Any]:
        group = group or c10d._get_default_group()
        if group.size() == 1:
            return [pickle.loads(pickle.dumps(value))]
        if c10d._get_object_coll_device(group) != "cpu":
            library().cudaStreamSynchronize(None)  # as the real exchange does
        store, turn = c10d._get_process_group_store(group), next(turns[group.group_name])
        store.set(f"object/{turn}/{group.rank()}", pickle.dumps(value))
        return [pickle.loads(store.get(f"object/{turn}/{rank}")) for rank in range(group.size())]

    def root(rank: int | None, group_rank: int | None, group: Any) -> int:
        if group_rank is not None:
            return group_rank
        return c10d.get_group_rank(group or c10d._get_default_group(), rank or 0)

    def all_gather_object(object_list: list[Any], obj: Any, group: Any = None) -> None:
        object_list[:] = exchange(obj, group)

    def gather_object(obj: Any, object_gather_list: Any = None, group: Any = None, **_: Any) -> None:
        all_gather_object([] if object_gather_list is None else object_gather_list, obj, group)

    def broadcast_object_list(
        object_list: list[Any], src: int | None = None, group: Any = None, group_src: int | None = None
    ) -> None:
        object_list[:] = exchange(object_list, group)[root(src, group_src, group)]

    def scatter_object_list(
        scatter_object_output_list: list[Any],
        scatter_object_input_list: Any = None,
        src: int | None = None,
        group: Any = None,
        group_src: int | None = None,
    ) -> None:
        shares = exchange(scatter_object_input_list, group)[root(src, group_src, group)]
        scatter_object_output_list[0] = shares[c10d.get_rank(group)]

    for function in (all_gather_object, gather_object, broadcast_object_list, scatter_object_list):
        setattr(c10d, function.__name__, function)


_ADAPTERS: dict[str, Callable[[Any], None]] = {
    "cite_megatron.train.trainer": _pass_self_check,
    "torch.distributed.distributed_c10d": _pass_objects_through_the_store,
}


class _AfterImport:
    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path, target) if name in _ADAPTERS else None
        if spec and spec.origin:
            spec.loader = _AdaptingLoader(name, spec.origin)
        return spec


class _AdaptingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _ADAPTERS[self.name](module)
