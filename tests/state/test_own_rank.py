import subprocess
import sys

import torch.distributed as dist

from speedtune.common import ranks


def test_asking_for_the_rank_imports_no_torch():
    code = (
        "import sys; from speedtune.common import ranks; "
        "print(ranks.own_rank(), ranks.world_size(), ranks.has_peers(), 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == ["0", "1", "False", "False"]


def test_the_launchers_word_counts_until_the_group_is_joined(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    assert ranks.expects_peers() and not ranks.has_peers() and not ranks.in_process_group()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert ranks.in_process_group() and ranks.is_rank() and not ranks.expects_peers()
    finally:
        dist.destroy_process_group()
