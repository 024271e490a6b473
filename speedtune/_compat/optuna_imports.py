"""Frees what Optuna holds of the program that first imported it."""

import sys


def drop_import_tracebacks() -> None:
    """Optuna keeps the error of each optional import that failed. Its traceback leads to every
    frame that was running then, and so would keep a script's model and workers alive for good."""
    for name, module in list(sys.modules.items()):
        imports = vars(module).get("_imports") if name.startswith("optuna.") else None
        if deferred := getattr(imports, "_deferred", None):
            deferred[0].__traceback__ = deferred[0].__context__ = None
