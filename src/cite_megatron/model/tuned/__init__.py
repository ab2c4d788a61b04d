"""The Triton kernels of the fused layers: all the work between one GEMM and the next, in fp32 registers.

Widths are compile-time constants and nothing is tuned at run time, so each kernel is compiled once for a
model. Every tensor is contiguous. A pointer that is None leaves its part out of the compiled kernel.
"""
