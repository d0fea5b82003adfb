"""Archives for tests, written by `tarfile`."""

import bz2
import gzip
import io
import lzma
import tarfile

COMPRESS = {"plain": bytes, "gzip": gzip.compress, "bzip2": bz2.compress, "xz": lzma.compress}


def entry(name, kind, target=""):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info


def tar_bytes(members, format=tarfile.PAX_FORMAT):
    """A member is a name, which is also its content, a (name, content) pair, or an `entry`."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format, encoding="utf-8") as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
                continue
            if isinstance(member, str):
                member = member, member.encode("utf-8", "surrogateescape")
            info = tarfile.TarInfo(member[0])
            info.size = len(member[1])
            archive.addfile(info, io.BytesIO(member[1]))
    return buffer.getvalue()


def write(path, members, codec="plain", **options):
    path.write_bytes(COMPRESS[codec](tar_bytes(members, **options)))
    return path


def pairs(numbers):
    return [f"{number}.{field}" for number in numbers for field in ("jpg", "cls")]


def sample(key, fields=("jpg", "cls")):
    content = {field: f"{key}.{field}".encode("utf-8", "surrogateescape") for field in fields}
    return {"__key__": str(key), **content}
