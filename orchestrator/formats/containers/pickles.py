"""Reads pickles without running them.

`pickletools` splits the stream into opcodes, and this file builds plain data from those. Nothing
is imported or called: a short allowlist of containers becomes dicts and lists, and every other
object an inert `Stub`. Tuples and sets become kinds of list, so nothing nested is ever hashed.
"""

import pickletools
from dataclasses import dataclass, field
from typing import Any, BinaryIO

_DICTS = {"collections.OrderedDict", "collections.defaultdict", "builtins.dict"}
_LISTS = {"torch.Size"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = {
    opcode.name
    for opcode in pickletools.opcodes
    if opcode.arg and opcode.stack_after and not opcode.stack_before
} - {"GET", "BINGET", "LONG_BINGET", "GLOBAL", "PERSID", "EXT1", "EXT2", "EXT4"}

PERSISTENT = "persistent id"
KEY = "key"  # of a dict, that is itself a container


@dataclass(eq=False, repr=False, slots=True)
class Stub:
    """A class or function by name or, with `arguments`, a call of one."""

    name: str
    arguments: list[Any] = field(default_factory=list)
    state: Any = None
    items: dict[Any, Any] | None = None  # if it is a kind of dict


class Tuple(list[Any]):
    __slots__ = ()


class Set(list[Any]):
    __slots__ = ()


_KINDS = {"LIST": list, "TUPLE": Tuple, "SET": Set, "FROZENSET": Set}


def parse(data: bytes | BinaryIO, persistent: list[Any] | None = None) -> Any:
    """Build plain data from a pickle. Malformed input raises ValueError, LookupError or TypeError.

    `persistent` receives the persistent ids.
    """
    stack: list[Any] = []
    outer: list[list[Any]] = []  # the stacks that each MARK has set aside
    memo: dict[int, Any] = {}
    for opcode, argument, _ in pickletools.genops(data):
        name: str = opcode.name
        if name in _LITERALS:
            stack.append(argument)
            continue
        marked: list[Any] = []
        if pickletools.markobject in opcode.stack_before:
            marked, stack = stack, outer.pop()
        match name:
            case "MEMOIZE":
                memo[len(memo)] = stack[-1]
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                memo[argument] = stack[-1]  # type: ignore[index]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(memo[argument])  # type: ignore[index]
            case "MARK":
                outer.append(stack)
                stack = []
            case "TUPLE" | "LIST" | "FROZENSET" | "EMPTY_TUPLE" | "EMPTY_LIST" | "EMPTY_SET":
                stack.append(_KINDS[name.removeprefix("EMPTY_")](marked))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(Tuple([stack.pop() for _ in range(int(name[-1]))][::-1]))
            case "EMPTY_DICT" | "DICT":
                stack.append(_set_items({}, marked))
            case "SETITEM" | "SETITEMS":
                items = marked if name == "SETITEMS" else [stack.pop(-2), stack.pop()]
                _set_items(stack[-1], items)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = [stack.pop()] if name == "APPEND" else marked
                if isinstance(stack[-1], list):
                    stack[-1].extend(items)
            case "NONE" | "NEWTRUE" | "NEWFALSE":
                stack.append(_CONSTANTS[name])
            case "GLOBAL":
                stack.append(Stub(str(argument).replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(Stub(".".join([stack.pop(-2), stack.pop()])))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                if name == "NEWOBJ_EX":
                    stack.pop()
                stack.append(_call(stack.pop(-2), stack.pop()))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Stub):
                    stack[-1].state = state
            case "BINPERSID":
                stack.append(Stub(PERSISTENT, stack.pop()))
                if persistent is not None:
                    persistent.append(stack[-1].arguments)
            case "POP":
                stack.pop()
            case "DUP":
                stack.append(stack[-1])
            case "PROTO" | "FRAME" | "POP_MARK" | "STOP":
                pass
            case _:
                raise ValueError(f"the pickle opcode {name} is not supported")
    return stack.pop()


def _call(function: Any, arguments: list[Any]) -> Any:
    name = function.name if isinstance(function, Stub) else ""
    if name in _DICTS:
        pairs = arguments[0] if arguments and isinstance(arguments[0], list) else []  # Python 2's
        return _set_items({}, [each for key, value in pairs for each in (key, value)])
    return arguments[0] if name in _LISTS else Stub(name, arguments)


def _set_items(target: Any, items: list[Any]) -> Any:
    if isinstance(target, Stub):
        target.items = _set_items(target.items or {}, items)
    elif isinstance(target, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            target[Stub(KEY, [key]) if isinstance(key, list | dict) else key] = value
    return target


def fields_of(node: Stub) -> dict[str, Any]:
    """Return an object's attributes. The state of an object with slots is a pair of dicts."""
    return dict(node.state[1] if isinstance(node.state, list) else node.state)
