"""Has the signatures of AITER's two calls, and asserts what its kernels take for granted."""

import torch


class StandIn:
    def __init__(self):
        self.calls, self.fault = [], None

    def rms_norm(self, input, weight, epsilon, use_model_sensitive_rmsnorm=0):
        assert not use_model_sensitive_rmsnorm
        self._begin("rms_norm", weight, epsilon, input)
        return self._normalised(input.float(), weight, epsilon)

    def rmsnorm2d_fwd_with_add(
        self, out, input, residual_in, residual_out, weight, epsilon, gemma_norm=False, use_model_sensitive_rmsnorm=0
    ):
        assert not (gemma_norm or use_model_sensitive_rmsnorm)
        self._begin("rmsnorm2d_fwd_with_add", weight, epsilon, input, residual_in, out, residual_out)
        assert all(each.is_contiguous() for each in (out, residual_in, residual_out))
        assert len({input.data_ptr(), out.data_ptr(), residual_out.data_ptr()}) == 3
        total = input.float() + residual_in.float()
        residual_out.copy_(self._narrowed(total, input.dtype))
        out.copy_(self._normalised(total, weight, epsilon))

    def _begin(self, name, weight, epsilon, *matrices):
        self.calls.append(name)
        if self.fault == "raises":
            raise ImportError("the build failed")
        rows, width = matrices[0].shape
        assert type(epsilon) is float and 0 < rows < 2**24 and width % 2 == 0
        assert weight.dtype in (torch.float16, torch.bfloat16) and weight.shape == (width,) and weight.is_contiguous()
        for each in matrices:
            assert (each.shape, each.dtype, each.stride(1)) == ((rows, width), weight.dtype, 1)

    def _normalised(self, wide, weight, epsilon):
        y = wide * torch.rsqrt(wide.square().mean(1, keepdim=True) + epsilon) * weight.float()
        if self.fault == "wrong":
            y[-1, -1] += 4
        return self._narrowed(y, weight.dtype)

    def _narrowed(self, wide, dtype):
        if self.fault == "truncates":
            wide = (wide.view(torch.int32) & -(2**16)).view(torch.float32)
        return wide.to(dtype)
