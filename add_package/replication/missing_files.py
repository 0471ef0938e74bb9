"""Says whether the user's code might take a file that has not arrived for one that does not exist.

A host may start on a part of a shared folder only if a missing file is sure to be noticed. It is
when Python opens the file (`data/folders/guard.py`), and when a reader raises. It is not when the
code asks whether the file exists, tests `cv2.imread` for None, or catches the reader's exception.
"""

import dis
import types
from itertools import pairwise

from add_package.replication.reachable import Reached, names_in, own_functions

_EXISTENCE_TESTS = frozenset({"exists", "lexists", "isfile", "is_file", "access", "suppress"})
# These run before the data set travels.
_CONSTRUCTORS = ("__init__", "__post_init__")


def may_overlook_files(reached: list[Reached], *, counts_except: bool) -> bool:
    """Reads the bytecode of the user's functions. `counts_except` makes any `except` suspect."""
    codes = (f.__code__ for f in own_functions(reached) if f.__name__ not in _CONSTRUCTORS)
    return any(
        names_in(code) & _EXISTENCE_TESTS
        or ("imread" in names_in(code) and _tests_a_local_for_none(code))
        or (counts_except and _has_except(code))
        for code in codes
    )


def _tests_a_local_for_none(code: types.CodeType) -> bool:
    pairs = pairwise(dis.get_instructions(code))
    return any(
        not load.opname.endswith("_ATTR")
        and (test.opname.endswith("NONE") or test.opname == "IS_OP")
        for load, test in pairs
    )


def _has_except(code: types.CodeType) -> bool:
    """Says whether the code has an exception handler, other than that of a `with` block."""
    pairs = pairwise(op.opname for op in dis.get_instructions(code))
    return any(one == "PUSH_EXC_INFO" and other != "WITH_EXCEPT_START" for one, other in pairs)
