"""Reads the numbers off a pickled set of integers without unpickling it: nothing is imported or called."""

import pickletools
from typing import Any

from mmreplay.errors import DatasetError

_PASSED = {"PROTO", "FRAME", "STOP", "MEMOIZE", "BINPUT", "LONG_BINPUT"}
_INTEGERS = {"BININT", "BININT1", "BININT2", "LONG1"}
_ATOMS = {"SHORT_BINBYTES", "SHORT_BINUNICODE", "BINUNICODE", "GLOBAL", "NONE", "NEWTRUE", "NEWFALSE"}
_JOINED = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "STACK_GLOBAL": 2, "BUILD": 2}


def integers(data: bytes, name: str) -> list[int]:
    try:
        members = _outline(data)
        if type(members) is list and all(type(member) is int and 0 <= member < 2**63 for member in members):
            return members
    except (ValueError, IndexError, AttributeError):
        pass
    raise DatasetError(f"{name} is not a plain set of integers, and is never unpickled")


def _outline(data: bytes) -> Any:
    """Follows the opcodes that such a set needs in protocols 3 to 5, with a list in place of the set."""
    stack: list[Any] = []
    marks: list[int] = []

    def popped(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    for opcode, argument, _ in pickletools.genops(data):
        if (code := opcode.name) in _INTEGERS | _ATOMS:
            stack.append(argument)
        elif code in ("BINGET", "LONG_BINGET"):
            stack.append(None)  # only a scalar's constructor and dtype come again, never a set's member
        elif code in ("EMPTY_SET", "EMPTY_LIST"):
            stack.append([])
        elif code == "MARK":
            marks.append(len(stack))
        elif code in ("ADDITEMS", "APPENDS", "APPEND"):
            members = popped(1 if code == "APPEND" else len(stack) - marks.pop())
            stack[-1].extend(members)
        elif code == "TUPLE" or code in _JOINED:
            stack.append(tuple(popped(_JOINED.get(code) or len(stack) - marks.pop())))
        elif code == "REDUCE":
            match popped(2):
                case ["builtins set", (list() as members,)]:
                    stack.append(members)
                case [_, (_, bytes() as scalar)] if len(scalar) in (4, 8):  # numpy's, from dtype and bytes
                    stack.append(int.from_bytes(scalar, "little", signed=True))
                case _:
                    stack.append(None)
        elif code not in _PASSED:
            raise ValueError(code)
    return stack.pop()
