"""Gives the GPU's code values on a CPU: Triton's interpreter, and a cuBLASLt written from NVIDIA's manual."""

import ctypes
import os
from contextlib import contextmanager
from unittest.mock import patch

import torch

from cite_megatron.model.tuned import cublaslt

# The numbers of NVIDIA's headers. test_gemm.py compares them with a copy of those, where there is one.
HEADER = {
    "CUDA_R_32F": 0,
    "CUDA_R_16BF": 14,
    "CUDA_R_8F_E4M3": 28,
    "CUDA_R_8F_E5M2": 29,
    "CUBLAS_COMPUTE_32F": 68,
    "CUBLAS_OP_T": 1,
    "CUBLASLT_MATMUL_DESC_TRANSA": 3,
    "CUBLASLT_MATMUL_DESC_A_SCALE_POINTER": 17,
    "CUBLASLT_MATMUL_DESC_B_SCALE_POINTER": 18,
    "CUBLASLT_MATMUL_DESC_FAST_ACCUM": 25,
    "CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES": 1,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES": 5,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES": 6,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES": 7,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES": 8,
}
_DTYPES = {
    HEADER["CUDA_R_32F"]: torch.float32,
    HEADER["CUDA_R_16BF"]: torch.bfloat16,
    HEADER["CUDA_R_8F_E4M3"]: torch.float8_e4m3fn,
    HEADER["CUDA_R_8F_E5M2"]: torch.float8_e5m2,
}
_ATTRIBUTE_BYTES = {
    "MatmulDesc": {"TRANSA": 4, "A_SCALE_POINTER": 8, "B_SCALE_POINTER": 8, "FAST_ACCUM": 1},
    "MatmulPreference": {"MAX_WORKSPACE_BYTES": 8, **{f"MIN_ALIGNMENT_{m}_BYTES": 4 for m in "ABCD"}},
}


@contextmanager
def emulated_gpu():
    """Triton reads TRITON_INTERPRET as it is imported, so the process must have started with it."""
    assert os.environ.get("TRITON_INTERPRET") == "1"
    with patch("triton.runtime.interpreter._convert_float", _convert_as_a_gpu_does), emulated_cublaslt():
        yield


@contextmanager
def emulated_cublaslt():
    library = _CublasLt()
    with (
        patch.multiple(cublaslt, _library=lambda: library, _stream=lambda _: None),
        patch.object(torch.cuda, "current_blas_handle", lambda: 1),
    ):
        yield library
    cublaslt._plan.cache_clear()
    cublaslt._context.cache_clear()


def _convert_as_a_gpu_does(values, source, target, _rounding):
    """To the nearest even number, and FP8 saturates. The interpreter's own conversion loses carries."""
    names = {"fp32": torch.float32, "bf16": torch.bfloat16}
    names |= {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
    source, target = names[source.name], names[target.name]
    numbers = torch.frombuffer(bytearray(values.tobytes()), dtype=source).float()
    if target.itemsize == 1:
        numbers = numbers.clamp(torch.finfo(target).min, torch.finfo(target).max)
    bits = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}[target.itemsize]
    return numbers.to(target).view(bits).numpy().reshape(values.shape)


class _CublasLt:
    """D = alpha * scales * op(A) B + beta * C, on column-major matrices, with the manual's rules for FP8."""

    def __init__(self):
        self._objects, self.calls = [None], 0

    def _create(self, handle, value):
        handle._obj.value = len(self._objects)
        self._objects.append(value)

    def _set(self, kind, prefix, handle, attribute, value, size):
        (name,) = (name for name in _ATTRIBUTE_BYTES[kind] if HEADER[prefix + name] == attribute)
        assert size.value == _ATTRIBUTE_BYTES[kind][name], name
        self._objects[handle.value][name] = value._obj.value

    def _matrix(self, address, layout):
        dtype, rows, columns, stride = self._objects[layout.value]
        assert stride >= rows and stride * dtype.itemsize % 16 == 0 and address.value % 16 == 0
        return _at(address.value, dtype, columns * stride).view(columns, stride)[:, :rows].T

    def cublasLtMatmulDescCreate(self, handle, compute, scale):
        assert (compute, scale) == (HEADER["CUBLAS_COMPUTE_32F"], HEADER["CUDA_R_32F"])
        self._create(handle, {})

    def cublasLtMatrixLayoutCreate(self, handle, dtype, rows, columns, stride):
        self._create(handle, (_DTYPES[dtype], rows.value, columns.value, stride.value))

    def cublasLtMatmulPreferenceCreate(self, handle):
        self._create(handle, {})

    def cublasLtMatmulPreferenceDestroy(self, handle):
        self._objects[handle.value] = None

    def cublasLtMatmulDescSetAttribute(self, *arguments):
        self._set("MatmulDesc", "CUBLASLT_MATMUL_DESC_", *arguments)

    def cublasLtMatmulPreferenceSetAttribute(self, *arguments):
        self._set("MatmulPreference", "CUBLASLT_MATMUL_PREF_", *arguments)

    def cublasLtMatmulAlgoGetHeuristic(self, _handle, _description, a, b, c, d, _preference, _n, _out, found):
        a, b, c, d = (self._objects[layout.value][0] for layout in (a, b, c, d))
        both_fp8 = a.itemsize == b.itemsize == 1 and torch.float8_e4m3fn in (a, b)
        found._obj.value = int((both_fp8 or a == b == torch.bfloat16) and c == d and c.itemsize > 1)

    def cublasLtMatmul(self, _handle, description, alpha, *arguments):
        a, b, beta = self._matrix(*arguments[0:2]), self._matrix(*arguments[2:4]), arguments[4]
        c, d = self._matrix(*arguments[5:7]), self._matrix(*arguments[7:9])
        settings, factor = self._objects[description.value], alpha._obj.value
        assert settings["TRANSA"] == HEADER["CUBLAS_OP_T"]  # the only layout of FP8 before Blackwell
        for scale in ("A_SCALE_POINTER", "B_SCALE_POINTER"):
            assert (scale in settings) == (a.itemsize == 1)
            factor *= _at(settings[scale], torch.float32, 1).item() if scale in settings else 1
        addend = beta._obj.value * c.float() if beta._obj.value else 0  # with beta at zero, C is not read
        d.copy_(factor * (a.float().T @ b.float()) + addend)
        self.calls += 1


def _at(address, dtype, count):
    return torch.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype=dtype)
