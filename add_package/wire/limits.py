"""The most that a decoder accepts. Each is far above real use, and is checked before any work."""

from add_package.errors import Malformed

# A job's or a result's record, without its payloads.
RECORD_BYTES = 16 << 20
# One task's arguments or result, one `put` value, or one tile.
PAYLOAD_BYTES = 64 << 30
# A URL, as in an invitation.
URL_CHARACTERS = 4096


def check_payload(size: object) -> None:
    if not (isinstance(size, int) and 0 <= size <= PAYLOAD_BYTES):
        raise Malformed(f"a payload of {size!r} bytes is beyond the limit of 64 GiB")
