"""Pickles of plain data, read in bounded time and memory.

`pickle.Unpickler` cannot be bounded: it allocates what an opcode claims, and hashing a key of a few
bytes can take years or overflow the stack. So the opcodes that `pickletools` parses are run here.
"""

import io
import itertools
import pickletools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any

_MOST_BYTES = 1 << 24
_MOST_STEPS = 2_000_000  # opcodes, and visits to values. A character of Flair's takes about 20.
_MOST_DEPTH = 100
_CHARACTERS_PER_STEP = 8

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class Forbidden(Exception):
    """A name that has no stand-in."""


class PastLimit(Exception):
    """A limit that a file passes."""


def parts(value: Any) -> Iterator[Any]:
    """The value and all within it. One that is shared comes as often as it is referred to."""
    levels: list[Iterator[Any]] = [iter([value])]
    while levels:
        if len(levels) > _MOST_DEPTH:
            raise PastLimit(f"its values are nested more than {_MOST_DEPTH} deep")
        for part in levels[-1]:
            yield part
            inner = vars(part) if isinstance(part, types.SimpleNamespace) else part
            if isinstance(inner, dict | list | tuple):
                values = inner.values() if isinstance(inner, dict) else ()
                levels.append(itertools.chain(inner, values))
                break
        else:
            levels.pop()


class Pickles:
    """The pickles at the start of a file. Sets become sequences, and numeric keys text.

    Whatever `load` returns, or passes to a stand-in, is within the limits even when written out.
    """

    def __init__(
        self, file: IO[bytes], stand_ins: Mapping[str, Any], persistent: Callable[[Any], Any]
    ) -> None:
        self._content = io.BytesIO(file.read(_MOST_BYTES))
        self._persistent = persistent
        self._steps = 0
        self._stand_ins = {
            "collections.OrderedDict": self._dictionary,
            "collections.defaultdict": lambda *_: {},
            "builtins.int": None,  # only ever a defaultdict's factory
            "__builtin__.long": None,
            "__builtin__.bytes": lambda: b"",
            "_codecs.encode": lambda text, _: str.encode(text, "latin-1"),  # bytes, in protocol 2
            **stand_ins,
        }

    def tell(self) -> int:
        return self._content.tell()

    def load(self) -> Any:
        """The next pickle's value."""
        stacks: list[list[Any]] = [[]]  # each mark begins another
        memo: dict[str, Any] = {}  # not by number: chosen numbers can make a dictionary crawl
        try:
            for opcode, argument, _ in pickletools.genops(self._content):
                self._spend(1)
                self._run(opcode.name, argument, stacks, memo)
        except ValueError:
            if self.tell() == _MOST_BYTES:
                raise PastLimit(f"its pickle takes more than {_MOST_BYTES >> 20} MiB") from None
            raise
        return self._counted(stacks[-1].pop())

    def _run(self, code: str, argument: Any, stacks: list[list[Any]], memo: dict[str, Any]) -> None:
        stack = stacks[-1]
        match code:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[str(len(memo) if argument is None else argument)] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[str(argument)])
            case "MARK":
                stacks.append([])
            case "BININT" | "BININT1" | "BININT2" | "BINFLOAT" | "BINBYTES" | "SHORT_BINBYTES":
                stack.append(argument)
            case "BINUNICODE" | "SHORT_BINUNICODE":
                stack.append(argument)
            case "INT" | "LONG" | "LONG1" if argument.bit_length() <= 128:
                stack.append(argument)
            case "BINSTRING" | "SHORT_BINSTRING":  # Python 2's
                stack.append(argument.encode("latin-1").decode())
            case "NONE" | "NEWTRUE" | "NEWFALSE" | "EMPTY_TUPLE":
                stack.append(_CONSTANTS[code])
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(_popped(stack, int(code[-1]))))
            case "TUPLE" | "FROZENSET":
                stacks[-2].append(tuple(stacks.pop()))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = _popped(stack, 1) if code == "APPEND" else stacks.pop()
                list.extend(stacks[-1][-1], items)
            case "SETITEM" | "SETITEMS":
                items = _popped(stack, 2) if code == "SETITEM" else stacks.pop()
                pairs = zip(items[::2], items[1::2], strict=True)
                dict.update(stacks[-1][-1], self._dictionary(pairs))
            case "GLOBAL":
                stack.append(self._stand_in(argument.split(" ")))
            case "STACK_GLOBAL":
                stack.append(self._stand_in(self._counted(_popped(stack, 2))))
            case "BINPERSID":
                stack.append(self._persistent(self._counted(stack.pop())))
            case "REDUCE" | "NEWOBJ" if isinstance(stack[-1], tuple):
                function, arguments = _popped(stack, 2)
                stack.append(function(*self._counted(arguments)))
            case "BUILD" if isinstance(stack[-1], dict):
                state = self._counted(stack.pop())
                if isinstance(stack[-1], types.SimpleNamespace):  # and not a state_dict's metadata
                    vars(stack[-1]).update(state)
            case _:
                raise ValueError(f"its pickle has a stray {code}")

    def _stand_in(self, names: list[str]) -> Any:
        if (name := ".".join(names)) not in self._stand_ins:
            raise Forbidden(repr(name[:100]))
        return self._stand_ins[name]

    def _dictionary(self, pairs: Iterable[Any] = ()) -> dict[str | bytes, Any]:
        return {self._key(key): value for key, value in pairs}

    def _key(self, key: Any) -> str | bytes:
        if not isinstance(self._counted(key), str | bytes | int):
            raise ValueError("a key in its pickle is neither text nor a whole number")
        return str(key) if isinstance(key, int) else key

    def _counted(self, value: Any) -> Any:
        for part in parts(value):
            characters = len(part) if isinstance(part, str | bytes) else 0
            self._spend(1 + characters // _CHARACTERS_PER_STEP)
        return value

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise PastLimit(f"its pickle takes more than {_MOST_STEPS:,} steps to read")


def _popped(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]
