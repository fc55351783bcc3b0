"""SGLang's official wheel, on the CPU. fusedvit must be installed, for its entry point."""

import os
import socket

import pytest

if [name for _, name in socket.if_nameindex() if name != "lo"]:
    pytest.exit(
        "SGLang may probe the network. Run: unshare -n sh -c 'ip link set lo up && python -m pytest tests_sglang'"
    )

os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    FUSEDVIT_BACKEND="triton",
    FUSEDVIT_SGLANG="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    SGLANG_HOST_IP="127.0.0.1",
    SGLANG_NCCL_SO_PATH=os.devnull,  # so two ranks use gloo
    TORCHDYNAMO_DISABLE="1",  # SGLang compiles its rotary, which takes longer than all these tests
    TRITON_INTERPRET="1",
)
