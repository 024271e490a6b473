"""Replaces the model of any script with a wait, as long as its step would be on a GPU.

A model runs once for each shape of input. Later calls sleep, and give a copy of that output, from
which no gradient flows to the model. So the losses mean nothing, and the cores are free to load.
public_programs.py installs this through sitecustomize.py, so it imports nothing of the project.
"""

import atexit
import os
import sys
import time

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import dataloader

# ResNet-50 trains on about 3,700 images a second on an H100. A small batch takes the least time.
SAMPLE_SECONDS, LEAST_SECONDS = 0.27e-3, 0.01
LEAST_PARAMETERS = 1000  # Transforms and losses are modules too, and have fewer.


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    needs_gradient = tensor.is_floating_point() and torch.is_grad_enabled()
    return tensor.detach().requires_grad_(needs_gradient).clone()


def replace_models() -> None:
    real_call = torch.nn.Module.__call__
    is_model: dict[int, bool] = {}
    outputs: dict[object, object] = {}
    running: list[torch.nn.Module] = []

    def call(module: torch.nn.Module, *args: object, **kwargs: object) -> object:
        if not running and id(module) not in is_model:
            is_model[id(module)] = sum(map(torch.numel, module.parameters())) >= LEAST_PARAMETERS
        if running or not is_model[id(module)]:
            return real_call(module, *args, **kwargs)
        shapes = tuple(each.shape for each in tree_leaves((args, kwargs)) if torch.is_tensor(each))
        key = id(module), module.training, shapes
        if key not in outputs:
            running.append(module)
            try:
                outputs[key] = real_call(module, *args, **kwargs)
            finally:
                running.pop()
        seconds = max(LEAST_SECONDS, SAMPLE_SECONDS * shapes[0][0])
        time.sleep(seconds if torch.is_grad_enabled() else seconds / 3)
        return tree_map_only(torch.Tensor, _copy, outputs[key])

    torch.nn.Module.__call__ = call


def report_waiting() -> None:
    """Prints the share of the time that loaders take, from the first batch to the last."""
    spans: list[tuple[float, float]] = []

    def timed(function):
        def call(self):
            start = time.perf_counter()
            try:
                return function(self)
            finally:
                spans.append((start, time.perf_counter()))

        return call

    def report(pid: int = os.getpid()) -> None:
        if spans and os.getpid() == pid:
            share = sum(end - start for start, end in spans) / (spans[-1][1] - spans[0][0])
            print(f"share of waiting: {share}", file=sys.stderr)

    dataloader.DataLoader.__iter__ = timed(dataloader.DataLoader.__iter__)
    dataloader._BaseDataLoaderIter.__next__ = timed(dataloader._BaseDataLoaderIter.__next__)
    atexit.register(report)
