"""Notices edits in place to what a random transform was given, which no hole would show."""

from typing import Any

from speedtune.state.digests import digest, is_image


class Arguments:
    """PIL images are left out. They are seldom edited in place, and slow to compare."""

    def __init__(self, args: Any, kwargs: dict[str, Any]) -> None:
        self._given = [each for each in (*args, *kwargs.values()) if not is_image(each)]
        self._digests = [*map(digest, self._given)]

    def edited(self) -> list[Any]:
        """Since the last call."""
        before = self._digests
        self._digests = [*map(digest, self._given)]
        rows = zip(self._given, before, self._digests, strict=True)
        return [each for each, old, new in rows if old != new]

    def hold_part_of(self, result: Any) -> bool:
        """Whether the transform has edited one that it does not return, such as the boxes."""
        parts = result.values() if isinstance(result, dict) else ()
        returned = (result, *(result if isinstance(result, tuple | list) else parts))
        return not {*map(id, self.edited())} <= {*map(id, returned)}
