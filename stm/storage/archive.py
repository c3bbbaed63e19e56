"""Nested tensors and plain values in one versioned safetensors file. Reading runs no code from it."""

import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from stm.files import AnyPath, atomic_write

VERSION = 4  # migrations.py converts earlier versions.
MODEL_FORMAT, CHECKPOINT_FORMAT = "stm-model", "stm-checkpoint"
_LENGTH_BYTES = 8  # A safetensors file starts with the length of its header.


def write(path: AnyPath, file_format: str, content: dict[str, Any]) -> None:
    """Store dicts, lists, tensors and JSON values atomically. A tensor is named by its dotted key path."""
    tensors: dict[str, Tensor] = {}

    def extract_tensors(value: Any, name: str) -> Any:
        """Move the tensors of `value` to `tensors`, and return its JSON schema."""
        if isinstance(value, Tensor):
            tensors[name] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            return {"tensor": name}
        if isinstance(value, dict):  # Stored as pairs, because JSON converts integer keys to strings.
            return {
                "dict": [
                    [key, extract_tensors(item, f"{name}.{key}".lstrip("."))] for key, item in value.items()
                ]
            }
        if isinstance(value, list | tuple):
            return [extract_tensors(item, f"{name}.{i}") for i, item in enumerate(value)]
        return value

    metadata = {
        "format": file_format,
        "format_version": str(VERSION),
        "content": json.dumps(extract_tensors(content, "")),
    }
    serialised = _sort_header(safetensors.torch.save(tensors, metadata))
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(serialised)  # A full disk raises OSError here.


def _sort_header(serialised: bytes) -> bytes:
    """Sort the keys of a safetensors header, whose metadata is serialised in a random order."""
    end = _LENGTH_BYTES + int.from_bytes(serialised[:_LENGTH_BYTES], "little")
    header = json.dumps(json.loads(serialised[_LENGTH_BYTES:end]), sort_keys=True, separators=(",", ":"))
    header += " " * (-len(header) % _LENGTH_BYTES)  # Aligns the tensors.
    return b"".join(
        [len(header).to_bytes(_LENGTH_BYTES, "little"), header.encode(), memoryview(serialised)[end:]]
    )


def read(path: AnyPath, file_format: str) -> dict[str, Any]:
    """Return the content as it was written, on the CPU. Raises ValueError for any other file."""
    file_type = file_format.removeprefix("stm-")
    if not Path(path).is_file():
        raise ValueError(f"there is no {file_type} file {path}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != file_format:
                problem = f"is not an stm {file_type} file"
            elif (version := int(metadata["format_version"])) > VERSION:
                problem = f"has format version {version}, and this release reads up to {VERSION}: upgrade stm"
            else:
                return dict(_insert_tensors(json.loads(metadata["content"]), file, set(file.keys())))
    except (safetensors.SafetensorError, OSError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is truncated, damaged or not an stm {file_type} file ({error})") from error
    raise ValueError(f"{path} {problem}")


def read_version(path: AnyPath) -> int:
    """Return the format version of a file that `read` accepts."""
    with safetensors.safe_open(path, "pt") as file:
        return int(file.metadata()["format_version"])


def _insert_tensors(schema: Any, file: Any, unread_names: set[str]) -> Any:
    if isinstance(schema, list):
        return [_insert_tensors(item, file, unread_names) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "tensor" in schema:
        unread_names.remove(schema["tensor"])  # Repeated references would each allocate a copy.
        return file.get_tensor(schema["tensor"]).clone()  # The original is a view of the mapped file.
    return {key: _insert_tensors(item, file, unread_names) for key, item in schema["dict"]}
