"""Warp-specialised kernels in Gluon, for bf16 on sm_90."""
