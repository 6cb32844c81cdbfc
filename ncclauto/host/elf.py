"""The part of a shared library that tells the loader what to load, and from where."""

import struct
from pathlib import Path

NEEDED, _STRTAB, RPATH, RUNPATH = 1, 5, 15, 29
_LOAD, _DYNAMIC = 1, 2


def dynamic_strings(path: Path) -> dict[int, list[str]]:
    """The NEEDED, RPATH and RUNPATH entries of a 64-bit little-endian library, if it is one."""
    found: dict[int, list[str]] = {NEEDED: [], RPATH: [], RUNPATH: []}
    try:
        with path.open("rb") as file:

            def at(offset: int, size: int) -> bytes:
                file.seek(offset)
                return file.read(size)

            if at(0, 6) != b"\x7fELF\x02\x01":
                return found
            start, size, count = struct.unpack("<Q14xHH", at(32, 26))
            # type, offset in the file, address, size
            segments = [struct.unpack("<I4xQQ8xQ", at(start + i * size, 40)) for i in range(count)]
            table = b"".join(at(offset, n) for kind, offset, _, n in segments if kind == _DYNAMIC)
            entries = list(struct.iter_unpack("<qQ", table))
            address = dict(entries)[_STRTAB]
            strings = next(
                offset + address - base
                for kind, offset, base, n in segments
                if kind == _LOAD and base <= address < base + n
            )
            for tag, value in entries:
                if tag in found:
                    text = at(strings + value, 8192).partition(b"\0")[0]
                    found[tag].append(text.decode(errors="surrogateescape"))
    except (OSError, KeyError, StopIteration, struct.error):
        pass
    return found
