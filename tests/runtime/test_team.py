import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from tests.support.team import free_port
from torchstress.runtime import distributed


@pytest.mark.parametrize(
    ("config", "kind"), [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu"), ("cpu:gloo", "cpu")]
)
def test_messages_go_through_the_card_where_the_group_has_no_cpu_backend(monkeypatch, config, kind):
    group = mock.Mock(**{"get_backend.return_value": "undefined", "get_backend_config.return_value": config})
    monkeypatch.setattr(distributed, "dist", group)
    monkeypatch.setattr(distributed, "choose_device", torch.device)
    assert distributed.Team(distributed=True).device.type == kind


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_ranks_wait_for_one_another_longer_than_the_callers_group_would(pytestconfig):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.support.late_rank"]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath, env=environment, timeout=300)


@pytest.mark.cuda(real="NCCL")
@pytest.mark.parametrize("group", ["ours", "callers"])
def test_nccl_gives_one_process_verdicts_and_each_rank_keeps_to_its_card(pytestconfig, group):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={min(2, torch.cuda.device_count())}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, *launcher, *address, "-m", "tests.support.card_ranks", "cuda", group]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath, timeout=200)
