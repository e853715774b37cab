"""Sends objects to this job's own workers, which never run the script or notebook that defined them."""

import io
import pickle
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from trainer_core.errors import UserError


class ByValue(ExitStack):
    """Pickles `value` with the code of its classes and functions. Close it once the workers have ended."""

    def __init__(self, value: Any) -> None:
        super().__init__()
        self.value = value
        self._packed: bytes | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self._packed is None:
            self._packed = _pack(self.value, Path(self.enter_context(tempfile.TemporaryDirectory("-weights"))))
        return _unpack, (self._packed,)


def _pack(value: Any, scratch: Path) -> bytes:
    """Pickle `value`. Parameters go in files that all workers map, so that eight ranks do not hold eight copies."""
    import cloudpickle
    from safetensors import SafetensorError
    from safetensors.torch import save_file
    from torch import nn

    files: list[dict[str, Any]] = [{}]

    def write() -> None:
        save_file(files[-1], scratch / str(len(files)))
        files[-1].clear()
        files.append({})

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, thing: Any) -> Any:
            if type(thing) is not nn.Parameter or thing.is_meta:
                return super().reducer_override(thing)
            if sum(tensor.nbytes for tensor in files[-1].values()) > 2**30:
                write()
            key = str(len(files[-1]))
            files[-1][key] = thing.detach().to("cpu", copy=True).contiguous()
            return _parameter, (scratch / str(len(files)), key, thing.requires_grad)

    packed = io.BytesIO()
    try:
        Pickler(packed).dump(value)
        if files[-1]:
            write()
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        fix = "open files and connections on first use, or start the script with torchrun, or use nproc=1"
        raise UserError(f"your objects cannot be sent to the other ranks ({error}); {fix}") from None
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot pass the model through {scratch} ({error}); set TMPDIR to a larger disk") from None
    return packed.getvalue()


def _unpack(packed: bytes) -> ByValue:
    return ByValue(pickle.loads(packed))


def _parameter(path: Path, key: str, requires_grad: bool) -> Any:
    from torch import nn

    return nn.Parameter(_mapped(path)[key], requires_grad)


@cache
def _mapped(path: Path) -> dict[str, Any]:
    from safetensors.torch import load_file

    return load_file(path)
