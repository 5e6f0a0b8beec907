"""Convert pytorchcv's MobileNetV1, the class-balancing paper's, into a file for `model.weights`.

    pip install torch pytorchcv
    python tools/convert_pytorchcv.py mobilenet_w1.safetensors                # downloads
    python tools/convert_pytorchcv.py mobilenet_w1.safetensors --source FILE  # its .pth or .pth.zip

Only this tool needs PyTorch. It loads with PyTorch's restricted unpickler.
"""

import argparse
import io
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save

from jaxcl.config import Model
from jaxcl.data.files import reading
from jaxcl.errors import InputError
from jaxcl.models import pretrained

_REMEDY = "Use pytorchcv's own file for mobilenet_w1, or torch.save that model's state_dict()."


def downloaded() -> Path:
    try:
        from pytorchcv.models.common.model_store import get_model_file

        return Path(get_model_file("mobilenet_w1"))
    except Exception as error:
        raise InputError(
            f"pytorchcv could not get mobilenet_w1 ({type(error).__name__}). Download it from "
            "https://github.com/osmr/imgclsmob/releases/tag/v0.0.155, and name it with --source."
        ) from error


def read(source: Path) -> dict[str, np.ndarray]:
    with reading(source):
        content = source.read_bytes()
        if source.suffix == ".zip":
            with zipfile.ZipFile(source) as archive:
                names = (n for n in archive.namelist() if not Path(n).name.startswith("."))
                content = archive.read(next((n for n in names if n.endswith(".pth")), "a .pth"))
    try:
        state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        return {name: tensor.float().contiguous().numpy() for name, tensor in state.items()}
    except Exception as error:
        raise InputError(
            f"{source} is not a plain state_dict of tensors ({type(error).__name__}). {_REMEDY}"
        ) from error


def convert(source: Path, target: Path) -> None:
    """Nothing is written unless jaxcl can load it."""
    content = save(read(source))
    with tempfile.TemporaryDirectory() as scratch:
        (trial := Path(scratch, "trial.safetensors")).write_bytes(content)
        try:
            pretrained.load(Model(name="mobilenet_v1", weights=str(trial)), (), Path(scratch))
        except InputError as error:
            cause = str(error).replace(str(trial), str(source)).partition(" Set model.")[0]
            raise InputError(f"{cause} {_REMEDY}") from error
    try:
        target.write_bytes(content)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}.") from error


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", type=Path, help="the .safetensors file to write")
    parser.add_argument("--source", type=Path, help="a .pth or .pth.zip; by default a download")
    args = parser.parse_args()
    try:
        if args.target.suffix != ".safetensors":
            raise InputError(f"The file to write must end in .safetensors, unlike {args.target}.")
        convert(args.source or downloaded(), args.target)
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    print(f"Now run with --config.model.weights={args.target}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
