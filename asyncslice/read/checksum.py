"""The CRC-32C that ends every chunk."""

from google_crc32c import value as crc32c

from asyncslice.read.plan import CHECKSUM_SIZE, DamageError, Status


def check_chunk(chunk: bytes, expected: int) -> bytes:
    """A chunk without its checksum, which must be right and be the one that the catalog lists."""
    if len(chunk) < CHECKSUM_SIZE:
        raise DamageError(Status.WRONG_SIZE)
    body = chunk[:-CHECKSUM_SIZE]
    computed = crc32c(body)
    if computed.to_bytes(CHECKSUM_SIZE, "little") != chunk[-CHECKSUM_SIZE:]:
        raise DamageError(Status.WRONG_CHECKSUM)
    if computed != expected:
        raise DamageError(Status.WRONG_CHUNK)
    return body
