"""Which images of a folder are the samples, in what order, and of which class."""

import re
from collections import Counter, defaultdict

from speedtune.errors import UsageError

TRAIN = ("train", "training")
_HELD_OUT = r"val|valid|validate|validation|test|testing|dev|eval|evaluation|hold_?out|held_?out"
_QUALIFIER = r"(set|data|dataset|split|images?|imgs?|public|private|dev|[a-z]*\d+[a-z]?)"
# `val2017`, `test_set` and `testA`, but not `valley`, `valve` or `test_tube`.
_IS_HELD_OUT = re.compile(rf"({_HELD_OUT})(s|[ab]|_[a-z]|_?{_QUALIFIER}(_{_QUALIFIER})*)?")
# These may be parts of a split, but don't prove one.
_MAY_BE_A_PART = re.compile(rf"({_HELD_OUT}|train|training)(_.*|val)?|unlabell?ed|extra")


def _is(pattern: re.Pattern[str], name: str) -> bool:
    return bool(pattern.fullmatch(re.sub(r"[-. ]", "_", name.lower())))


def _listed(names: list[str]) -> str:
    return ", ".join(f"{name}/" for name in names[:3]) + ", ..." * (len(names) > 3)


def training_part(root: str, paths: list[str]) -> str:
    """The `train/` level of a split, or "" where `train` is absent or a class like the others."""
    inside = defaultdict[str, Counter[str]](Counter)  # Images by subfolder, or under "" if in none.
    for top, *rest in (path.split("/", 2) for path in paths if "/" in path):
        inside[top][rest[0] if len(rest) > 1 else ""] += 1
    trains = [top for name in TRAIN for top in sorted(inside) if top.lower() == name]
    if not trains:
        return ""
    train, others = trains[0], sorted(inside.keys() - {trains[0]})
    classes = inside[train].keys() - {""}
    nested = inside[train].total() > 2 * inside[train][""]
    has_classes = nested and len(classes) > 1
    alike = [top for top in others if classes & inside[top].keys()]
    parts = [top for top in others if _is(_IS_HELD_OUT, top) or _is(_MAY_BE_A_PART, top)]
    held_out = any(_is(_IS_HELD_OUT, top) for top in others) or any(
        top.lower().startswith(("val", "test")) for top in alike
    )
    unexplained = [top for top in others if top not in parts and top not in alike]

    if held_out:
        is_split = has_classes or not unexplained
    elif not others:
        return f"{train}/" * nested
    elif not has_classes or (len(others) > 1 and parts != others):
        return ""
    else:
        is_split = all(top in alike or "_" not in top for top in parts) and parts == others
    if not is_split:
        raise UsageError(
            f"Can't tell whether {train}/ in {root} is the training split, or a class like "
            f"{_listed(unexplained or others)}. If it is the split, name {root}/{train} itself. "
            "If it is a class, rename it, for example to train_class."
        )
    if twins := [top for top in trains if top.lower() == train.lower()][1:]:
        raise UsageError(
            f"{root} has more than one training split: {_listed([train, *twins])}. "
            f"Name the one to read, such as {root}/{train}."
        )
    return f"{train}/"


def labelled(root: str, paths: list[str]) -> list[tuple[str, str]]:
    """Each sample's path and class, in torchvision's order. A flat folder is the one class ""."""
    filed = [path for path in paths if "/" in path]
    if not filed:
        return [(path, "") for path in sorted(paths)]
    classes, loose = sorted({path.partition("/")[0] for path in filed}), len(paths) - len(filed)
    if loose > len(filed) or (1 < loose == len(filed) and len(classes) == 1):
        raise UsageError(
            f"Can't tell which images in {root} are the samples: {loose:,} are in no class folder, "
            f"and {len(filed):,} are in {_listed(classes)}. Move the loose ones into a class "
            "folder, or move whichever are not samples out."
        )
    filed.sort(key=lambda path: (path.partition("/")[0], *path.rsplit("/", 1)))
    return [(path, path.partition("/")[0]) for path in filed]
