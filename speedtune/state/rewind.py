"""Takes back what drawing random numbers changes in a dataset, so that a worker can be kept."""

from collections.abc import Mapping

from speedtune.state.generators import own_generators
from speedtune.state.random_state import GLOBAL_NAMES, RandomState, is_generator
from speedtune.state.reachable import Reachable

_TRANSFORMS = ("albumentations.", "monai.transforms.")  # How their modules' names begin.


def _is_library_transform(thing: object) -> bool:
    """A user's subclass of one is not."""
    return callable(thing) and str(type(thing).__module__).startswith(_TRANSFORMS)


class Rewind:
    """It covers the data's own generators, the variables that hold them, and the attributes of
    albumentations' and MONAI's transforms, which keep their latest draws there.

    Other attributes stay as loading left them. One may say that a set-up has run, which could fail
    or do harm if it ran again in the same process.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        reached = Reachable(roots, extra_objects=0)
        self.names = reached.names  # That the user's code among the roots mentions.
        self._generators = RandomState(own_generators(reached))
        self._variables = [
            (group.owner, name, group.owner[name])
            for group in reached.variables
            for name in group.paths
            if type(group.owner) is dict and is_generator(group.owner.get(name))
        ]
        transforms = (each.thing for each in reached.objects if _is_library_transform(each.thing))
        self._attributes = [(vars(each), vars(each).copy()) for each in transforms]

    def apply(self) -> bool:
        """Gives whether there may have been something to take back."""
        has_drawn = bool(self._generators.changed() - GLOBAL_NAMES)
        self._generators.restore(but=GLOBAL_NAMES)
        for table, name, generator in self._variables:
            has_drawn |= table.get(name) is not generator
            table[name] = generator
        for attributes, earlier in self._attributes:
            attributes.clear()
            attributes.update(earlier)
        return has_drawn or bool(self._attributes)
