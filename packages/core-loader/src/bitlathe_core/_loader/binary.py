"""Reads the headers of ELF, Mach-O and PE files, and nothing else of them.

The system's loader maps a file without checking its length, so one that is cut off kills the
process with SIGBUS. It also reports another architecture as "No such file or directory".
"""

from __future__ import annotations

import os
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from bitlathe_core._loader import systems

_ELF_MACHINES = {3: "x86", 21: "ppc64", 22: "s390", 40: "arm", 62: "x86_64", 183: "arm64"}
_MACH_MACHINES = {7: "x86", 0x01000007: "x86_64", 0x0100000C: "arm64"}
_PE_MACHINES = {0x14C: "x86", 0x8664: "x86_64", 0xAA64: "arm64"}


class Unusable(Exception):
    """A candidate cannot be used. The message is the reason."""


class Foreign(Unusable):
    """It is for another architecture or system."""


class Binary(NamedTuple):
    own_name: str = ""
    """The name by which other libraries ask for it, if it declares one."""
    needs: tuple[str, ...] = ()
    """The libraries that it imports (ELF and PE)."""
    rpath: tuple[str, ...] = ()
    runpath: tuple[str, ...] = ()


def read_binary(path: Path) -> Binary:
    """Raises Unusable unless `path` is a whole library for this system and architecture."""
    try:
        if not path.is_file():  # Opening a pipe would block.
            raise Unusable("it is not a file, or is a broken link")
        with path.open("rb") as stream:
            file = _File(stream)
            (magic,) = file.unpack("4s", 0)
            for start, kind, read in _FORMATS:
                if magic.startswith(start):
                    if kind != systems.current().format:
                        raise Foreign(f"it is for another operating system ({kind} format)")
                    return read(file)
            raise Unusable(f"it is not a shared library: it starts with {magic!r}")
    except OSError as error:
        raise Unusable(f"it cannot be read: {error.strerror}") from None


class _File:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._size = os.fstat(stream.fileno()).st_size

    def require(self, end: int) -> None:
        if end > self._size:
            raise Unusable(f"it is truncated: it has {self._size} bytes and needs at least {end}")

    def unpack(self, layout: str, at: int) -> tuple[Any, ...]:
        size = struct.calcsize(layout)
        self.require(at + size)
        self._stream.seek(at)
        return struct.unpack(layout, self._stream.read(size))

    def string(self, at: int) -> str:
        self.require(at + 1)
        self._stream.seek(at)
        return os.fsdecode(self._stream.read(4096).partition(b"\0")[0])


def _require_architecture(*found: str) -> None:
    ours = systems.architecture()
    if ours and ours not in found:
        theirs = " and ".join(found)
        raise Foreign(f"it is for another architecture: {theirs}, and this process is {ours}")


def _file_offset(address: int, segments: list[tuple[int, int, int]]) -> int:
    """Each segment is an offset in the file, an address in memory and a size."""
    for offset, start, size in segments:
        if start <= address < start + size:
            return offset + address - start
    raise Unusable("it is damaged: a header points outside its segments")


def _read_elf(file: _File) -> Binary:
    width, endian = file.unpack("BB", 4)
    order = ">" if endian == 2 else "<"
    if width == 2:
        header, segment, entry = "H12xQQ6xHHHH", "I4xQQ8xQ", "qQ"
    else:
        header, segment, entry = "H8xII6xHHHH", "III4xI", "iI"
    machine, table, sections, stride, count, *section_shape = file.unpack(order + header, 18)
    _require_architecture(_ELF_MACHINES.get(machine, f"ELF machine {machine}"))
    file.require(sections + section_shape[0] * section_shape[1])

    segments, dynamic = [], range(0)
    for index in range(count):
        kind, offset, address, size = file.unpack(order + segment, table + index * stride)
        if kind == 1 and size:  # PT_LOAD
            file.require(offset + size)
            segments.append((offset, address, size))
        elif kind == 2:  # PT_DYNAMIC
            dynamic = range(offset, offset + size, struct.calcsize(order + entry))
    tags: dict[int, list[int]] = {}
    for at in dynamic:
        tag, value = file.unpack(order + entry, at)
        if tag == 0:
            break
        tags.setdefault(tag, []).append(value)
    if 5 not in tags:  # DT_STRTAB. A download that set the file's size first ends in zeros.
        raise Unusable("it is damaged, or not a shared library: it has no dynamic section")
    strings = _file_offset(tags[5][0], segments)
    needs, soname, rpath, runpath = (
        [file.string(strings + at) for at in tags.get(tag, [])]
        for tag in (1, 14, 15, 29)  # DT_NEEDED, DT_SONAME, DT_RPATH and DT_RUNPATH
    )
    return Binary(
        own_name="".join(soname),
        needs=tuple(needs),
        rpath=tuple(folder for text in rpath if text for folder in text.split(":")),
        runpath=tuple(folder for text in runpath if text for folder in text.split(":")),
    )


def _read_mach(file: _File, base: int = 0) -> Binary:
    machine, count = file.unpack("<I8xI", base + 4)
    _require_architecture(_mach_machine(machine))
    own_name, at = "", base + 32
    for _ in range(count):
        command, size = file.unpack("<II", at)
        if size < 8:
            raise Unusable("it is damaged: a load command has no size")
        if command == 0x19:  # LC_SEGMENT_64
            file.require(base + sum(file.unpack("<QQ", at + 40)))
        elif command == 0xD:  # LC_ID_DYLIB
            own_name = file.string(at + file.unpack("<I", at + 8)[0]).rpartition("/")[2]
        at += size
    return Binary(own_name)


def _read_fat_mach(file: _File) -> Binary:
    magic, count = file.unpack(">II", 0)
    layout = ">I4xQQ8x" if magic == 0xCAFEBABF else ">I4xII4x"
    if not 0 < count < 32:  # A Java class has the same magic number.
        raise Unusable("it is not a shared library")
    starts: dict[str, int] = {}
    for index in range(count):
        machine, start, size = file.unpack(layout, 8 + index * struct.calcsize(layout))
        file.require(start + size)
        starts.setdefault(_mach_machine(machine), start)
    _require_architecture(*starts)
    return _read_mach(file, starts[systems.architecture() or next(iter(starts))])


def _mach_machine(machine: int) -> str:
    return _MACH_MACHINES.get(machine, f"Mach-O CPU type {machine:#x}")


def _read_pe(file: _File) -> Binary:
    (header,) = file.unpack("<I", 0x3C)
    signature, machine, count, optional_size, magic = file.unpack("<4sHH12xH2xH", header)
    if signature != b"PE\0\0":
        raise Unusable("it is not a shared library: it has no PE header")
    _require_architecture(_PE_MACHINES.get(machine, f"PE machine {machine:#x}"))
    optional, sections = header + 24, []
    for index in range(count):
        address, size, offset = file.unpack("<12xIII", optional + optional_size + 40 * index)
        file.require(offset + size)
        sections.append((offset, address, size))
    needs = []
    (imports,) = file.unpack("<I", optional + (120 if magic == 0x20B else 104))
    while imports and (name := file.unpack("<12xI", _file_offset(imports, sections))[0]):
        needs.append(file.string(_file_offset(name, sections)))
        imports += 20
    return Binary(needs=tuple(needs))


_FORMATS = (
    (b"\x7fELF", "ELF", _read_elf),
    ((b"\xcf\xfa\xed\xfe", b"\xce\xfa\xed\xfe"), "Mach-O", _read_mach),
    ((b"\xca\xfe\xba\xbe", b"\xca\xfe\xba\xbf"), "Mach-O", _read_fat_mach),
    (b"MZ", "PE", _read_pe),
)
