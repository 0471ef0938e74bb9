"""The largest sizes that decoding accepts, which docs/guarantees.md lists.

Each is far above real use. They are checked before any work, so that a damaged or hostile message
cannot make its reader set aside memory without bound.
"""

# The size of a job's or a result's record, without its payloads.
RECORD_BYTES = 16 << 20
# The size of one task's arguments or result, one `put` value, or one tile.
PAYLOAD_BYTES = 64 << 30
# The length of a URL, as in an invitation.
URL_CHARACTERS = 4096
