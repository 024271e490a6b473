"""The private operations of torch and multiprocessing behind `keep_workers`."""

import gc
import multiprocessing
import pickle
import time
from multiprocessing.reduction import ForkingPickler

import psutil
import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.map import SequenceWrapper

from speedtune._compat import dataloader, kept_iterator, kept_processes, workers


def test_an_iterator_runs_another_epoch_as_a_new_one_would():
    loader = DataLoader(range(8), 2, shuffle=True, num_workers=2)
    iterator = iter(loader)
    for _ in range(len(loader)):
        next(iterator)
    ended, processes = kept_iterator.ended_copy(iterator), kept_iterator.processes_of(iterator)
    kept_iterator.set_aside(iterator)
    assert next(ended, None) is None and not kept_iterator.is_running(ended)
    assert kept_iterator.is_running(iterator) and all(each.is_alive() for each in processes)

    torch.manual_seed(0)
    new = iter(loader)
    expected = dataloader.seed_of(new), [batch.tolist() for batch in new], torch.rand(())
    torch.manual_seed(0)
    opening = kept_iterator.open_epoch(loader)
    kept_iterator.resume_torch_watching(iterator)
    kept_iterator.run_epoch(iterator, opening, loader)
    batches = [batch.tolist() for batch in iterator]
    assert (dataloader.seed_of(iterator), batches, torch.rand(())) == expected
    assert not any(each.is_alive() for each in processes)


def test_a_message_reaches_one_worker():
    iterator = iter(DataLoader(range(8), None, sampler=[], num_workers=2))
    kept_iterator.send(iterator, 1, (0, 5))
    assert workers.next_message(iterator, 30) == (0, 5)


def test_a_worker_can_tell_that_its_parent_is_alive():
    assert workers.parent_watch()()


def test_a_datapipe_with_indices_is_recognised():
    assert workers.is_any_datapipe(SequenceWrapper([1])) and not workers.is_any_datapipe([1])


def test_a_hidden_process_is_no_active_child():
    process = multiprocessing.Process(target=time.sleep, args=(60,))
    process.start()
    kept_processes.hide([process])
    hidden = multiprocessing.active_children()
    kept_processes.show([process])
    shown = multiprocessing.active_children()
    process.kill()
    process.join()
    assert process not in hidden and process in shown


def test_a_shared_value_can_be_sent_again_and_again():
    value = multiprocessing.get_context("spawn").Value("i", 0)

    def count_through_a_copy():
        with kept_processes.as_if_starting():
            sent = ForkingPickler.dumps(value)
        with kept_processes.closing_shared_arrays():
            pickle.loads(sent).value += 1
        gc.collect()
        return psutil.Process().num_fds()

    counts = [count_through_a_copy() for _ in range(10)]
    assert value.value == 10 and counts[-1] <= counts[0] + 2
    with pytest.raises(RuntimeError, match="inheritance"):
        ForkingPickler.dumps(value)
