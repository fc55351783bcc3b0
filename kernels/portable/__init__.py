"""Kernels in plain Triton: any GPU from sm_80, any dtype and any shape."""
