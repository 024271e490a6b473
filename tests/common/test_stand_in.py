import copy
import pickle

import pytest
from torch.utils.data import Subset

from speedtune.loading.fetching import Threaded
from speedtune.state.digests import digests_of

SCALE = 2


class Scaled:
    def __getitem__(self, index):
        return index * SCALE


@pytest.mark.parametrize(
    "twin", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_stand_in_and_its_copies_add_nothing_to_the_dataset(twin):
    stand_in = twin(Threaded(Scaled(), 2))
    assert stand_in.__getitems__([1, 2]) == [2, 4]
    assert type(stand_in) is Threaded and vars(stand_in.__wrapped__) == {}


def test_the_code_of_a_dataset_behind_a_stand_in_is_followed():
    assert "SCALE" in digests_of(Subset(Threaded(Scaled(), 2), [0]))
