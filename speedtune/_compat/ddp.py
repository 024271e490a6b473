"""Finishes the collectives that a failed step has left open."""

from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from speedtune._compat.contracts import guarded


@guarded()
def gradient_stamps(model: Any) -> list[int]:
    """A number for each parameter, which changes whenever the reducer takes its gradient."""
    reducer = getattr(model, "reducer", None)  # There is none if all reduction is delayed.
    return list(reducer.get_backward_stats()) if reducer else []


@guarded()
def has_begun_static_graph(model: Any) -> bool:
    """Whether a backward pass has begun to record the model's static graph."""
    return bool(model.static_graph and model._static_graph_delay_allreduce_enqueued)


@guarded()
def reduce_zeros(model: Any, missing: list[bool]) -> None:
    """Hands the reducer a zero for each gradient that is `missing`. It then starts the collectives
    that the other ranks wait for, and is ready for the next step."""
    parameters, are_sparse = model._build_params_for_reducer()
    if all(missing):  # The forward pass may not have got to these.
        model.reducer._rebuild_buckets()
        with torch.enable_grad():  # Through these, the reducer takes every parameter to be in use.
            model.reducer.prepare_for_backward([each.view_as(each) for each in parameters])
    chosen, zeros = [], []
    for parameter, is_sparse, is_missing in zip(parameters, are_sparse, missing, strict=True):
        if is_missing:
            zero = parameter.new_zeros(()).expand_as(parameter)
            chosen.append(parameter)
            zeros.append(zero.to_sparse(1) if is_sparse else zero)
    torch.autograd.backward(chosen, zeros)


def collectives_started() -> int:
    """By this rank in the default group, or 0 where the backend doesn't count them."""
    with suppress(AttributeError, RuntimeError):
        world: Any = dist.group.WORLD
        return int(world._get_sequence_number_for_group())
    return 0


class SkipCollectives(TorchDispatchMode):
    """In this block, the first `count` collectives of the default group do nothing."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._left = count

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._left and func.namespace == "c10d":
            c10d: Any = torch._C._distributed_c10d
            names = [argument.name for argument in func._schema.arguments]
            if c10d.ProcessGroup.unbox(args[names.index("process_group")]) is dist.group.WORLD:
                done: Any = torch.futures.Future()
                done.set_result([])
                self._left, work = self._left - 1, c10d._create_work_from_future(done).boxed()
                return (args[0], work) if len(func._schema.returns) == 2 else work
        return func(*args, **(kwargs or {}))
