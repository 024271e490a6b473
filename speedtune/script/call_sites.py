"""Where in the user's code a loader was made. This imports nothing heavy."""

import sys
from traceback import walk_stack

from speedtune.common.identity import LIBRARIES

MADE_AT = "_speedtune_made_at"


def callers() -> tuple[str, ...]:
    """The user's own lines on the stack, innermost first; for an installed program, all lines."""
    places = [f"{frame.f_code.co_filename}:{line}" for frame, line in walk_stack(sys._getframe(2))]
    return tuple([place for place in places if not place.startswith(LIBRARIES)] or places)
