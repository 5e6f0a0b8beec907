"""Write a report's files to a folder that may also hold the user's own."""

from collections.abc import Mapping

from jaxcl.errors import InputError
from jaxcl.storage import files
from jaxcl.storage.files import AnyPath

_LIST = ".jaxcl-report"  # The files that an earlier report wrote. Only those are touched.


def replace(place: AnyPath, contents: Mapping[str, bytes | None]) -> None:
    """`contents` is by relative path, and None for a file that this report does not have."""
    written = [name for name, content in contents.items() if content is not None]
    # In this order, another process's files are listed by the time that they are seen.
    present = [name for name in contents if files.exists(place / name)]
    ours = set((files.read(place / _LIST) or b"").decode(errors="replace").splitlines())
    if foreign := [name for name in written if name in present and name not in ours]:
        raise InputError(
            f"{place / foreign[0]} is not from an earlier report, and would be replaced. "
            "Move it, or choose another folder with --out."
        )
    files.write(place / _LIST, "\n".join(sorted(ours.union(written))).encode())
    for name, content in contents.items():
        if content is not None:
            files.write(place / name, content)
        elif name in ours:
            with files.writing(place / name):
                files.remove(place / name)
    files.write(place / _LIST, "\n".join(written).encode())
