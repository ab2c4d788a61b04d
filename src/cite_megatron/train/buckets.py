"""Hides the all-gather of the updated weights behind the forward pass.

megatron gathers them a bucket at a time, and starts on the next bucket when one has been waited for. So a
gather has GEMMs beside it only if a layer runs between two waits.
"""

import itertools
from collections.abc import Callable
from typing import Any

from cite_megatron.model.gpt import PackedGPT

# megatron's own choice: enough to fill the links, for a few replicas and for each of many.
_LEAST_PARAMETERS, _PARAMETERS_FOR_A_REPLICA = 40_000_000, 1_000_000


def bucket_size(model: PackedGPT, replicas: int) -> int:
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


def gather_at_first_use(wrapped: Any) -> Callable[[], None]:
    """Returns a function that waits for all weights, for a reader that is not the model's forward pass.

    megatron's own hooks wait for a weight when its module is called. The fused layers and the loss read
    weights without that, so these hooks wait for a whole layer's at once.
    """
    wrapped.disable_forward_pre_hook(param_sync=False)
    in_order_of_use = list(reversed(wrapped.bucket_groups))

    def waiting_for(buckets: list[Any]) -> Callable[..., None]:
        def wait(*_: Any) -> None:
            for bucket in buckets:
                bucket.finish_param_sync()

        return wait

    for module, parameters in wrapped.module.parameters_in_order_of_use():
        needed = {wrapped.param_to_bucket_group[each] for each in parameters if each.requires_grad}
        module.register_forward_pre_hook(waiting_for([each for each in in_order_of_use if each in needed]))
    return waiting_for(in_order_of_use)
