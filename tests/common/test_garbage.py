import gc

from speedtune.common.garbage import no_full_collection


def test_trials_that_overlap_leave_the_collector_as_it_was():
    before, first, second = gc.get_threshold(), no_full_collection(), no_full_collection()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert gc.get_threshold() == before
