"""Create archives from a mapping of member names to bytes."""

import io
import math
import struct
import tarfile
import zipfile
import zlib
from functools import partial
from pathlib import Path

from vidprep.sources.archives import zstd

# RAR 4: the signature and the block types.
_RAR_SIGNATURE = b"Rar!\x1a\x07\0"
_RAR_MAIN_BLOCK = 0x73
_RAR_FILE_BLOCK = 0x74
_RAR_END_BLOCK = 0x7B
# Flags of a main block.
_RAR_VOLUME = 0x01
_RAR_NEW_VOLUME_NAMING = 0x10
_RAR_FIRST_VOLUME = 0x100
# Flags of a file block.
_RAR_SPLIT_BEFORE = 0x01
_RAR_SPLIT_AFTER = 0x02
RAR_SOLID = 0x10
_RAR_HAS_DATA = 0x8000
# Flags of an end block.
_RAR_HAS_NEXT_VOLUME = 0x01
_RAR_SKIP_IF_UNKNOWN = 0x4000


def read_files(directory, prefix=""):
    """Return a mapping from `prefix` plus each file's relative path to its bytes, sorted by path."""
    files = sorted(file for file in Path(directory).rglob("*") if file.is_file())
    return {prefix + file.relative_to(directory).as_posix(): file.read_bytes() for file in files}


def write_files(files, directory="."):
    for name, content in files.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return Path(directory)


def create_zip(files, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def create_tar(files, compression=""):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def create_7z(files, **options):
    """Return a 7z archive with one solid block. `options` go to `py7zr.SevenZipFile`."""
    import py7zr  # Imported lazily, because `make gpu-check` runs tests without the extras.

    buffer = io.BytesIO()
    filters = None if options else [{"id": py7zr.FILTER_LZMA2, "preset": 1}]
    with py7zr.SevenZipFile(buffer, "w", filters=filters, **options) as archive:
        for name, content in files.items():
            archive.writestr(content, name)
    return buffer.getvalue()


def _pack_rar_block(block_type, flags, body=b""):
    header_size = 7
    block = struct.pack("<BHH", block_type, flags, header_size + len(body)) + body
    return struct.pack("<H", zlib.crc32(block) & 0xFFFF) + block


def _pack_rar_file(name, content, chunk, flags):
    """Return a file block followed by `chunk`, which is the part of `content` that is in this volume."""
    encoded_name = name.encode()
    checksum = zlib.crc32(chunk if flags & _RAR_SPLIT_AFTER else content)
    fields = struct.pack(
        "<IIBIIBBHI",
        len(chunk),
        len(content),
        3,  # Host system: Unix.
        checksum,
        0x21 << 16,  # Modification time: 1980-01-01 in MS-DOS format.
        20,  # Minimum version: 2.0.
        0x30,  # Method: stored.
        len(encoded_name),
        0o100644,  # File mode.
    )
    return _pack_rar_block(_RAR_FILE_BLOCK, _RAR_HAS_DATA | flags, fields + encoded_name) + chunk


def _pack_rar_volume(body, volume_index, volume_count):
    main_flags = 0
    if volume_count > 1:
        main_flags = _RAR_VOLUME | _RAR_NEW_VOLUME_NAMING
        if volume_index == 0:
            main_flags |= _RAR_FIRST_VOLUME
    end_flags = _RAR_SKIP_IF_UNKNOWN
    if volume_index < volume_count - 1:
        end_flags |= _RAR_HAS_NEXT_VOLUME
    main_block = _pack_rar_block(_RAR_MAIN_BLOCK, main_flags, bytes(6))
    return _RAR_SIGNATURE + main_block + body + _pack_rar_block(_RAR_END_BLOCK, end_flags)


def create_rar_volumes(files, count=1, file_flags=0):
    """Return `count` volumes of an uncompressed RAR 4 archive. Each but the last ends in the middle of a file."""
    bodies = [b""]
    split_file_indices = {len(files) * volume_index // count for volume_index in range(1, count)}
    for file_index, (name, content) in enumerate(files.items()):
        if file_index in split_file_indices:
            midpoint = len(content) // 2
            bodies[-1] += _pack_rar_file(name, content, content[:midpoint], _RAR_SPLIT_AFTER)
            bodies.append(_pack_rar_file(name, content, content[midpoint:], _RAR_SPLIT_BEFORE))
        else:
            bodies[-1] += _pack_rar_file(name, content, content, file_flags)
    return [_pack_rar_volume(body, volume_index, count) for volume_index, body in enumerate(bodies)]


def create_rar(files):
    return create_rar_volumes(files)[0]


def split_into_parts(data, count):
    part_size = math.ceil(len(data) / count)
    return [data[start : start + part_size] for start in range(0, len(data), part_size)]


ARCHIVE_WRITERS = {
    "zip": create_zip,
    "tar": create_tar,
    "tar.gz": partial(create_tar, compression="gz"),
    "tar.bz2": partial(create_tar, compression="bz2"),
    "tar.xz": partial(create_tar, compression="xz"),
    "tar.zst": lambda files: zstd.compress(create_tar(files)),
    "7z": create_7z,
    "rar": create_rar,
}
