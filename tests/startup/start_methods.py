"""Chooses the default start method, as another Python or system would. It stays unset."""

import multiprocessing
import os

_DEFAULTS = multiprocessing.context._default_context
_STOCK, _ALL = _DEFAULTS._default_context, multiprocessing.get_all_start_methods()


def apply():
    method = os.environ.get("TEST_START_METHOD")
    _DEFAULTS._default_context = multiprocessing.get_context(method) if method else _STOCK
    multiprocessing.get_all_start_methods = lambda: sorted(_ALL, key=lambda each: each != method)
