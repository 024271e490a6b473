"""Tells data that gives the sample it is asked for from data that gives whatever comes next."""

import types

from speedtune._compat.dataloader import Loader
from speedtune.common.instructions import instructions
from speedtune.common.stand_in import innermost
from speedtune.isolation.guard.guard import Guard
from speedtune.loading.build import is_stream
from speedtune.state.held import datasets_in
from speedtune.state.reachable import Reachable


def _ignores_index(dataset: object) -> bool:
    method = getattr(type(dataset), "__getitem__", None)
    if not isinstance(method, types.FunctionType) or method.__code__.co_argcount < 2:
        return False
    code = method.__code__
    index = code.co_varnames[1]
    is_loaded = any("LOAD_FAST" in op.opname and op.argval == index for op in instructions(code))
    is_abstract = "NotImplementedError" in code.co_names
    return not (is_loaded or index in code.co_cellvars or is_abstract)


def _reads_in_order(loader: Loader) -> bool:
    """Whether a part of a map-style dataset never uses its index."""
    parts = datasets_in(innermost(loader.dataset)).values()
    return any(map(_ignores_index, parts))


def guard_for(loader: Loader) -> Guard:
    if not is_stream(loader):
        return Guard(in_order=_reads_in_order(loader), may_run_programs=True)
    names = Reachable({"dataset": loader.dataset, "init": loader.worker_init_fn}).names
    return Guard(in_order=True, divides="get_worker_info" in names)
