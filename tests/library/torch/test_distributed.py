import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.library.torch import ranks


def test_three_ranks_equal_one_process(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    command = [sys.executable, "-m", ranks.__name__, (tmp_path / "store").as_uri()]
    processes = [
        subprocess.Popen(
            [*command, str(rank), tmp_path],
            cwd=Path(__file__).parents[3],
            env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(3)
    ]
    outputs, errors = zip(*(process.communicate() for process in processes), strict=True)
    passed = [check.__name__ for check in ranks.CHECKS]
    assert [output.split() for output in outputs] == [passed] * 3, "\n".join(errors)
