"""The device interface, as far as it can be seen without an accelerator."""

import pytest
import torch
from hazards import Healthy
from helpers import using
from simulation import rehearse

from speedtune.machine.device import Device, is_accelerator_error


@pytest.mark.parametrize(
    ("name", "accelerated", "can_pin"),
    [("cpu", False, False), ("mps", True, False), ("cuda:1", True, True)],
)
def test_what_each_kind_of_device_offers(name, accelerated, can_pin):
    device = Device(torch.device(name))
    assert (device.accelerated, device.can_pin) == (accelerated, can_pin)


def test_tuning_reaches_the_accelerator_through_its_interface_alone():
    calls = set()

    class Recording(Device):
        accelerated = True

        def move(self, batch):
            calls.add("move")

        def synchronize(self):
            calls.add("synchronize")

        def save_random_state(self):
            return lambda: calls.add("restore")

    with using(device=Recording):
        result = rehearse(Healthy(), 16, num_workers=[0, 2])
    assert result.config.num_workers == 2 and calls == {"move", "synchronize", "restore"}


@pytest.mark.parametrize(
    ("text", "is_out_of_memory"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("Out of memory allocating 1,024 bytes", True),
        ("CUDA_ERROR_OUT_OF_MEMORY", True),
        ("CUDA error: an illegal memory access was encountered", False),
        ("shapes cannot be multiplied", False),
    ],
)
def test_each_library_s_words_for_running_out_of_memory(text, is_out_of_memory):
    wrapped = ValueError("The step failed.")
    wrapped.__cause__ = RuntimeError(text)
    for error in (RuntimeError(text), wrapped):
        assert Device(torch.device("cpu")).is_out_of_memory(error) == is_out_of_memory


@pytest.mark.parametrize(
    ("line", "is_from_device"),
    [
        ("RuntimeError: Cannot re-initialize CUDA in forked subprocess", True),
        ("cupy_backends.cuda.api.runtime.CUDARuntimeError: cudaErrorInitializationError: ", True),
        ("numba.cuda.cudadrv.error.CudaDriverError: initialized before forking", True),
        ("pycuda._driver.LogicError: cuCtxGetDevice failed: initialization error", True),
        ("RuntimeError: HIP error: initialization error", True),
        (
            "FileNotFoundError: [Errno 2] No such file or directory: '/data/CUDA/barracuda.jpg'",
            False,
        ),
        ("KeyError: ('hipCenter', 'cuID', 'Cudahy')", False),
        ("    images = images.to(CUDA)\nKeyError: 'cuda'", False),
    ],
)
def test_errors_that_come_from_using_a_device(line, is_from_device):
    assert is_accelerator_error(f"Traceback:\n{line}\n") == is_from_device


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
@pytest.mark.parametrize(
    ("flags", "code", "text"),
    [
        ([], 0, "warning: the GPU can't start, so this tunes for the CPU: The driver is too old."),
        (["--model", "squeezenet1_1"], 0, "the GPU can't start"),
        (["--device", "cuda"], 2, "error: Can't use device 'cuda': The driver is too old."),
    ],
)
def test_a_card_that_is_counted_but_cannot_start(run_script, flags, code, text):
    _, log = run_script(f"""
        import torch
        from simulation import simulated_times
        from speedtune.cli import app

        def refuse():
            raise RuntimeError("The driver is too old. Update it.")

        torch.cuda.device_count, torch.cuda._lazy_init = lambda: 1, refuse
        arguments = ["auto", "--image-size", "32", "--batch-size", "2", "--num-workers", "0"]
        with simulated_times():
            assert (app(arguments + {flags}, standalone_mode=False) or 0) == {code}
    """)
    assert text in log and "Traceback" not in log
