"""`fusedvit check`: which path runs on this machine, and how far its answer is from fp32."""

import copy
import dataclasses

import torch

from fusedvit.encoder import Encoder, choose_device, choose_dtype, default_dtype, load
from fusedvit.kernels import first_use
from fusedvit.kernels.inputs import Pixels
from fusedvit.vit.options import Options
from fusedvit.vit.runtime import Runtime
from fusedvit.vit.synthetic import TOWERS, randomize, sample

FP32_LIMIT = 5e-5
MARGIN = 1.5  # over PyTorch's own error in the same dtype


@dataclasses.dataclass(frozen=True)
class Report:
    model: str
    device: str
    dtype: torch.dtype
    path: str
    error: float
    pytorch_error: float

    @property
    def ok(self) -> bool:
        return self.error <= max(FP32_LIMIT, MARGIN * self.pytorch_error) < float("inf")

    def __str__(self) -> str:
        return (
            f"model:   {self.model}\n"
            f"device:  {self.device}, {str(self.dtype).removeprefix('torch.')}\n"
            f"backend: {self.path}\n"
            f"error:   {self.error:.2e} from fp32 on the CPU; PyTorch's own here is {self.pytorch_error:.2e}\n"
            f"result:  {'ok' if self.ok else 'WRONG'}"
        )


@torch.no_grad()
def check(
    model: str | None = None, device: str | None = None, dtype: str | None = None, backend: str = "auto"
) -> Report:
    """Encode two small random images with the model, or with a made-up tower that needs no download."""
    if model is None:
        where = choose_device(device)
        # On a GPU, the 8B tower's own kernels. On a CPU, a tower that the interpreter gets through in seconds.
        config = dataclasses.replace(
            TOWERS["8b" if where.type == "cuda" else "toy"], depth=2, deepstack_visual_indexes=(0,)
        )
        encoder = Encoder(config, backend=backend)
        randomize(encoder)
        encoder.to(where, choose_dtype(dtype) if dtype else default_dtype(where))
    else:
        encoder = load(model, device, dtype, backend)

    batch = sample(encoder.config, Pixels.form(), [(7, 5), (2, 3)], torch.device("cpu"))
    pytorch = Runtime(Options(backend="torch"))
    exact = pytorch.encode(copy.deepcopy(encoder).to("cpu", torch.float32), batch)[1]
    errors = [
        first_use.relative_error(runtime.encode(encoder, batch)[1], exact) for runtime in (encoder.runtime, pytorch)
    ]
    name = torch.cuda.get_device_name(encoder.device) if encoder.device.type == "cuda" else str(encoder.device)
    return Report(model or "random weights", name, encoder.dtype, str(encoder.runtime.choose(encoder)), *errors)
