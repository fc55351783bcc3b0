"""vLLM's official wheel, on the CPU and on loopback. fusedvit must be installed, for its entry point."""

import os

os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    FUSEDVIT_BACKEND="triton",
    FUSEDVIT_VLLM="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    TRITON_INTERPRET="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_TARGET_DEVICE="cpu",
)
