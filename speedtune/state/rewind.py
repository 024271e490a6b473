"""Takes back what drawing random numbers changes in a dataset, so that a worker can be kept."""

from collections.abc import Mapping

from speedtune.state.generators import is_library_transform, own_generators
from speedtune.state.random_state import GLOBAL_NAMES, RandomState
from speedtune.state.reachable import Reachable


class Rewind:
    """It covers the data's own generators, and the attributes in which albumentations' and MONAI's
    transforms keep their generators and their latest draws.

    Other attributes stay as loading left them. One may say that a set-up has run, which could fail
    or do harm if it ran again in the same process.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        reached = Reachable(roots, extra_objects=0)
        self.names = reached.names  # That the user's code among the roots mentions.
        self._generators = RandomState(own_generators(reached))
        transforms = (each.thing for each in reached.objects if is_library_transform(each.thing))
        self._attributes = [(vars(each), vars(each).copy()) for each in transforms]

    def apply(self) -> bool:
        """Gives whether there may have been something to take back."""
        has_drawn = bool(self._generators.changed() - GLOBAL_NAMES)
        self._generators.restore(but=GLOBAL_NAMES)
        for attributes, earlier in self._attributes:
            attributes.clear()
            attributes.update(earlier)
        return has_drawn or bool(self._attributes)
