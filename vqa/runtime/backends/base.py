"""What both stages ask of a device. These answers suit any; a subclass overrides those that it can better."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

lazy import numpy as np
lazy import torch


@dataclass(frozen=True)
class Backend:
    index: int = 0
    plain: bool = False  # swap no block in

    name: ClassVar[str]
    kind: ClassVar[str]  # PyTorch's word for it
    collectives: ClassVar[str | None] = None  # how its processes exchange gradients, if they can
    shares_cores: ClassVar[bool] = False  # whether its arithmetic runs on the host's cores
    batch_pixels: ClassVar[int] = 32 * 2048**2  # in one pass of a backbone, at most
    tasks_at_once: ClassVar[int] = 4  # on an extraction worker: one computes while the others decode or write
    answers_at_once: ClassVar[int] = 512
    cached_pictures: ClassVar[int] = 1 << 20  # how many stored grids to work on at a time
    steps_between_checks: ClassVar[int] = 20  # reading a loss waits for the device

    def __str__(self) -> str:
        return f"{self.name} device {self.index}"

    @classmethod
    def count(cls) -> int:
        """How many there are. It starts none of them."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return torch.device(self.kind, self.index)

    @property
    def blocks(self) -> frozenset[str]:
        """The names of the fast blocks that are worth swapping in here."""
        return frozenset({"pooling", "optimiser"})

    def describe(self) -> str:
        return self.name

    def environment(self) -> dict[str, str]:
        """For a worker process that is to see this device alone."""
        return {"CUDA_VISIBLE_DEVICES": ""}

    def start(self) -> None:
        """Run a real kernel, and raise what a device that is listed but unusable raises."""
        torch.ones(2, 2, device=self.device).exp().sum().item()

    def enter(self) -> None:
        """Every thread that touches the device calls this first."""

    def release(self) -> None:
        """Give cached memory back."""

    # Precision

    @property
    def training_half(self) -> torch.dtype | None:
        """A half type that runs in hardware, and has the range that gradients need."""
        return None

    @property
    def inference_half(self) -> torch.dtype | None:
        return self.training_half

    def autocast(self, half: torch.dtype | None) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, half, enabled=half not in (None, torch.float32))

    @contextmanager
    def repeatable(self, exact: bool) -> Iterator[None]:
        """Convolutions give the same result in every run; with `exact`, in true float32."""
        yield

    def place[Module: torch.nn.Module](self, model: Module) -> Module:
        return model.to(self.device)

    # Randomness

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """The caller's generators are as they were afterwards."""
        own = [] if self.device.type == "cpu" else [self.index]
        with torch.random.fork_rng(own, device_type=self.device.type):
            self.seed(seed)
            yield

    # Transfers

    @property
    def readers(self) -> int:
        """How many threads prepare batches ahead."""
        return 3

    def has_room(self, size: int) -> bool:
        """Whether to keep this many bytes of features on the device."""
        return False

    def upload(self, array: np.ndarray) -> torch.Tensor:
        """For small arrays."""
        return torch.from_numpy(array).to(self.device)

    def upload_rows(self, rows: Sequence[np.ndarray]) -> torch.Tensor:
        """Large arrays, stacked."""
        return self.upload(np.stack(rows))

    def download(self, tensors: Sequence[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
        """Start copies to main memory, after the work queued so far. The function returned waits for them."""
        copies = [tensor.to("cpu", copy=True) for tensor in tensors]
        return lambda: copies
