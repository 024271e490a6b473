import gc
from pathlib import Path

from speedtune._compat.optuna_imports import drop_import_tracebacks


def test_optuna_keeps_no_frame_of_its_importer():
    import optuna

    drop_import_tracebacks()
    errors = (each for each in gc.get_objects() if issubclass(type(each), ImportError))
    files = [
        each.__traceback__.tb_frame.f_code.co_filename for each in errors if each.__traceback__
    ]
    assert not [file for file in files if Path(file).is_relative_to(optuna.__path__[0])]
