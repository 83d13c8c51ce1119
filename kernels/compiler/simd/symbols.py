"""Reads which symbols a 64-bit object file needs. LLVM writes Mach-O for macOS, and ELF for all other systems."""

import struct
from collections.abc import Iterator

_ELF_SYMBOL_TABLE, _MACH_SYMBOL_TABLE = 2, 2
_MACH_UNDEFINED = 1  # and external
_FROM_THE_LOADER = {"", "_GLOBAL_OFFSET_TABLE_", ".TOC."}


def needed_by(code: bytes) -> set[str]:
    return set(_of_elf(code) if code.startswith(b"\x7fELF") else _of_mach(code)) - _FROM_THE_LOADER


def _text_at(code: bytes, start: int) -> str:
    return code[start : code.index(0, start)].decode()


def _of_elf(code: bytes) -> Iterator[str]:
    first, step, count = struct.unpack_from("=40xQ10xHH", code)
    sections = [struct.unpack_from("=4xI16xQQI", code, first + i * step) for i in range(count)]
    for kind, start, size, strings in sections:
        if kind == _ELF_SYMBOL_TABLE:
            for name, section in struct.iter_unpack("=I2xH16x", code[start : start + size]):
                if not section:
                    yield _text_at(code, sections[strings][1] + name)


def _of_mach(code: bytes) -> Iterator[str]:
    (commands,) = struct.unpack_from("=16xI", code)
    position = 32  # after the header
    for _ in range(commands):
        command, size = struct.unpack_from("=II", code, position)
        if command == _MACH_SYMBOL_TABLE:
            start, count, strings = struct.unpack_from("=8xIII", code, position)
            for name, kind in struct.iter_unpack("=IB11x", code[start : start + 16 * count]):
                if kind == _MACH_UNDEFINED:
                    yield _text_at(code, strings + name).removeprefix("_")
        position += size
