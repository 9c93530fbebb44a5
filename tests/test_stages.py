import os
import signal

import pytest
from etils import epath

from prm.errors import PreemptedError, UserError
from prm.stages import run_stage


def test_a_stage_stops_on_sigterm_then_resumes_and_grows(tmp_path):
    computed = []

    def compute_shard(index):
        computed.append(index)
        if index == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return [{"index": index}]

    directory = epath.Path(tmp_path)
    with pytest.raises(PreemptedError):
        run_stage(directory, {"seed": 0}, 3, compute_shard)
    assert computed == [0, 1]
    stage = run_stage(directory, {"seed": 0}, 4, compute_shard)
    assert [row["index"] for row in stage.read_rows()] == computed == [0, 1, 2, 3]


def test_a_stage_refuses_another_cache_key_and_a_second_writer(tmp_path):
    directory = epath.Path(tmp_path)
    run_stage(directory, {"seed": 0}, 1, lambda _: [])
    with pytest.raises(UserError, match="seed=1 differs from 0"):
        run_stage(directory, {"seed": 1}, 1, lambda _: [])
    with pytest.raises(UserError, match="in use"):
        run_stage(directory, {"seed": 0}, 2, lambda _: run_stage(directory, {"seed": 0}, 1, list))
