import threading

import pytest

from speedtune.common.files import write_atomically


@pytest.mark.filterwarnings("error")
def test_writers_at_once_never_leave_a_mixed_entry(tmp_path):
    path, entries = tmp_path / "entry", [bytes([n]) * 200_000 for n in range(4)]
    write_atomically(path, entries[0])
    writers = [
        threading.Thread(target=lambda data=data: [write_atomically(path, data) for _ in range(10)])
        for data in entries
    ]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert path.read_bytes() in entries
    assert list(tmp_path.iterdir()) == [path]
