"""megatron-core as the parallel runtime: its process groups, its data-parallel wrapper and its optimizer.

What the trainer needs of megatron's internals is in this file, so a new release is checked against it alone.
"""

import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core import optimizer as megatron_optimizer
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import random

from cite_megatron.model.execution import Execution

# megatron's own choice of a bucket: enough to fill the links, for a few replicas and for each of many.
_LEAST_PARAMETERS, _PARAMETERS_FOR_A_REPLICA = 40_000_000, 1_000_000


@contextmanager
def megatron_started(execution: Execution) -> Iterator[ProcessGroupCollection]:
    """The process groups of one layout. megatron's own code still reads a global copy of them in places."""
    with warnings.catch_warnings(), ExitStack() as alive:
        # megatron itself calls two collectives by names that torch deprecates, which no user can change.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated")
        if execution.device.type == "cpu":
            alive.enter_context(megatron_on_cpu())
        parallel_state.initialize_model_parallel(
            execution.tensor_parallel, execution.pipeline_parallel, create_gloo_process_groups=False
        )
        alive.callback(parallel_state.destroy_model_parallel)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        yield _process_groups(execution)


def _process_groups(execution: Execution) -> ProcessGroupCollection:
    """Neighbouring ranks share a layer, as in megatron's own order, since they talk the most."""
    grid = torch.arange(dist.get_world_size()).view(
        execution.pipeline_parallel, -1, execution.tensor_parallel
    )

    alone = dist.new_subgroups(1)[0]

    def group(ranks: torch.Tensor) -> Any:
        """This rank's, among those of the last dimension."""
        members = ranks.flatten(0, -2).tolist()
        return dist.new_subgroups_by_enumeration(members)[0] if len(members[0]) > 1 else alone

    pipelines, data = grid.permute(1, 2, 0), group(grid.transpose(1, 2))
    tensor, model = group(grid), group(grid.transpose(0, 1).flatten(1))
    ends = group(pipelines[..., [0, -1]]) if execution.pipeline_parallel > 1 else alone
    return ProcessGroupCollection(
        **dict.fromkeys(("tp", "tp_cp", "expt_tp"), tensor),
        **dict.fromkeys(("dp", "dp_cp", "expt_dp"), data),
        **dict.fromkeys(("mp", "tp_ep_pp"), model),
        **dict.fromkeys(("cp", "ep"), alone),
        pp=group(pipelines),
        embd=ends,  # which hold the two copies of a tied embedding
        pos_embd=None,
        intra_dist_opt=dist.group.WORLD,
    )


class Replicated(DistributedDataParallel):
    """A model whose gradients are summed over the replicas. With `sharded`, each updates a share of it.

    The new weights are then gathered a bucket at a time, and the next bucket starts when one has been waited
    for. So a gather has GEMMs beside it only if a layer runs between two waits.
    """

    def __init__(self, model: Any, sharded: bool) -> None:
        config, groups = model.config, model.pg_collection
        replicas = groups.dp.size()
        # Overlap needs a gradient for every weight in every step, which transformers' modules do not promise.
        overlaps = replicas > 1 and not config.execution.is_stock
        reduction = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=overlaps,
            use_distributed_optimizer=sharded,
            overlap_param_gather=sharded and overlaps,
            bucket_size=bucket_size(model, replicas) if overlaps else None,
        )
        options = {}
        if sharded and hasattr(DistributedOptimizer, "compute_full_param_layout"):  # 0.16 has no such step
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            size = reduction.bucket_size if groups.pp.rank() == 0 else None
            layout = DistributedOptimizer.compute_full_param_layout(trained, size, replicas, reduction)
            options["full_param_layout"] = layout
        super().__init__(config, reduction, model, pg_collection=groups, **options)
        self.sharded = sharded
        config.no_sync_func = self.no_sync
        # Given the token count, megatron would wait for the device to read it; the optimizer takes the mean.
        config.finalize_model_grads_func = lambda models, _count, **options: finalize_model_grads(
            models, **options
        )
        if sharded and overlaps:
            self._gather_at_first_use()

    def wait_for_weights(self, buckets: list[Any] | None = None) -> None:
        """For all of them by default, as a reader must that is not the model's forward pass."""
        for bucket in reversed(self.bucket_groups) if self.ddp_config.overlap_param_gather else ():
            if buckets is None or bucket in buckets:
                bucket.finish_param_sync()

    def release(self) -> None:
        """The wrapper's hooks close a cycle through autograd's C++ nodes, which Python cannot collect."""
        self.grad_accs.clear()

    def _gather_at_first_use(self) -> None:
        """megatron's own hooks wait for a weight when its module is called.

        The fused layers and the loss read weights without that, so these hooks wait for a whole layer's.
        """
        self.disable_forward_pre_hook(param_sync=False)
        for module, parameters in self.module.parameters_in_order_of_use():
            needed = [self.param_to_bucket_group[each] for each in parameters if each.requires_grad]
            module.register_forward_pre_hook(lambda *_, needed=needed: self.wait_for_weights(needed))


def bucket_size(model: Any, replicas: int) -> int:
    """In parameters. No layer needs two new buckets, and the first layer comes with the embedding."""
    sizes = [parameter.numel() for parameter in model.parameters() if parameter.requires_grad]
    modules = [model.embedding] if model.pre_process else []
    first = [each for module in (*modules, model.decoder.layers[0]) for each in module.parameters()]
    before_any_gemm = sum(parameter.requires_grad for parameter in first)
    layer = sum(each.numel() for each in model.decoder.layers[0].parameters() if each.requires_grad)

    def splits_the_beginning(size: int) -> bool:
        filled = 0
        for place in reversed(range(1, len(sizes))):  # megatron fills its buckets from the end
            filled += sizes[place]
            if filled >= size and place < before_any_gemm:
                return True
            filled *= filled < size
        return False

    least = max(_LEAST_PARAMETERS, _PARAMETERS_FOR_A_REPLICA * replicas, layer + 1)
    return next(itertools.filterfalse(splits_the_beginning, itertools.count(least, least // 8)))


def run_schedule(
    model: Any, groups: Any, forward: Callable[..., Any], batches: list[Any], **options: Any
) -> Any:
    """Passes micro-batches through the pipeline's stages, and back unless `forward_only`."""
    if groups.pp.size() > 1:
        options["p2p_communicator"] = P2PCommunicator(groups.pp, model.config)
    return get_forward_backward_func(groups.pp.size())(
        forward_step_func=forward,
        data_iterator=iter(batches),
        model=[model],
        num_microbatches=len(batches),
        micro_batch_size=1,
        pg_collection=groups,
        **options,
    )


def optimizer_of(model: Replicated, config: Any) -> Any:
    """With torch's AdamW, so that every backend and every machine update with the same code.

    megatron would take that of Transformer Engine or apex, which is no faster, and which no trial checks.
    """
    with patch.object(megatron_optimizer, "USING_PYTORCH_OPTIMIZER", True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "MimoModelConfig is experimental")  # a class that we never use
        chain = megatron_optimizer.get_megatron_optimizer(
            config, [model], use_gloo_process_groups=False, pg_collection=model.module.pg_collection
        )
    (optimizer,) = chain.chained_optimizers
    return optimizer


def owned_ranges(model: Replicated) -> Iterator[tuple[Any, int, int]]:
    """The flat range of each parameter whose summed gradient this rank has. Each bucket is shared evenly."""
    group = model.module.pg_collection.dp
    rank, ranks = (group.rank(), group.size()) if model.sharded else (0, 1)
    for buffer in model.buffers:
        for parameter, (start, end, number) in buffer.param_index_map.items():
            bucket = buffer.buckets[number]
            share = bucket.grad_data.numel() // ranks
            first = bucket.offset + rank * share
            yield parameter, max(first, start) - start, min(first + share, end) - start


def master_weights(optimizer: Any, parameter: Any) -> tuple[Any, int] | None:
    """This rank's flat range of a parameter in fp32, and where it starts. None if it has no share."""
    if not isinstance(optimizer, DistributedOptimizer):
        return getattr(parameter, "main_param", parameter), 0
    if parameter not in optimizer.model_param_group_index_map:
        return None
    group, index = optimizer.model_param_group_index_map[parameter]
    start = optimizer._get_model_param_range_map(parameter)["param"].start
    return optimizer.optimizer.param_groups[group]["params"][index], start


# The rest lets unmodified megatron-core run on a CPU. It asks for CUDA by name in a few dozen places, though
# its arithmetic is plain torch. While a model is alive, its modules see a `torch` whose GPU is the CPU.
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
