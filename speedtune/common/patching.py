"""Changes attributes for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager

_MISSING = object()


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of an instance, a class or a module, and afterwards leaves no trace.

    An attribute that `owner` only inherited, or did not have, is deleted again.
    """
    namespace = getattr(owner, "__dict__", {})
    was_own = name in namespace
    # From the namespace where possible, since `getattr` would unwrap a static or class method.
    original = namespace[name] if was_own else getattr(owner, name, _MISSING)
    setattr(owner, name, value)
    was_added = original is _MISSING or (name in namespace and not was_own)
    try:
        yield
    finally:
        if was_added:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


@contextmanager
def attributes_restored(owner: object) -> Iterator[None]:
    """Afterwards, an instance has the attributes that it had before, and no others."""
    before = dict(vars(owner))
    try:
        yield
    finally:
        vars(owner).clear()
        vars(owner).update(before)
