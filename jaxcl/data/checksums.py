"""Seal a JSON object with a CRC-32 that is kept within it."""

import json
import zlib
from collections.abc import Mapping
from typing import Any


class BadChecksum(OSError):
    """What was read is not what was written."""


def seal(about: Mapping[str, Any]) -> dict[str, Any]:
    """Add a checksum of the other entries."""
    content = {key: value for key, value in about.items() if key != "crc32"}
    return content | {"crc32": zlib.crc32(json.dumps(content).encode())}


def check_seal(about: Mapping[str, Any], source: object) -> None:
    if about["crc32"] != seal(about)["crc32"]:
        raise BadChecksum(f"{source} does not match its checksum")
