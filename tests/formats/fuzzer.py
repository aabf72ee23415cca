"""Opens damaged model files under a cap on memory and time. It fails on all but a `UserError`.

    python -m tests.formats.fuzzer FOLDER FIRST COUNT

A case depends only on its number. After a failure, its file is the one left in FOLDER.
"""

import collections
import gzip
import io
import json
import math
import pathlib
import pickletools
import random
import re
import resource
import signal
import struct
import sys
import warnings
import zipfile

import numpy as np

import jaxpt
from tests import flairs
from tests.torch_files import CRAFTED, write_torch_file
from tests.vector_files import VECTORS, WORDS, binary_file, fasttext_file

SPARE_BYTES = 400 << 20
CPU_SECONDS = 20  # for one case, so that a hang ends
EXTREMES = [0, 1, -1, 100, 255, 2**16, 2**30, 2**31 - 1, -(2**31), 2**32, 2**62, 2**63 - 1, 10**29]
ODD_VALUES = [*EXTREMES, None, math.inf, math.nan, "x", b"\xff", [], [[1], 2], {}, (1, 2)]
ODD_VALUES += [np.ones(0), np.ones(3), np.full((24, 3), np.nan), flairs.Dictionary()]


def mutated(content, draw):
    content = bytearray(content)
    for _ in range(draw.choice([1, 1, 2, 4])):
        # Sizes lie near the start, and a zip's near the end.
        at = draw.randrange(1 + min(len(content), draw.choice([16, 128, 10**6, 10**6])))
        at = len(content) - at if draw.random() < 0.2 else at
        extreme, kind = draw.choice(EXTREMES), draw.randrange(10)
        if kind < 3 and at < len(content):
            content[at] ^= 1 << draw.randrange(8)
        elif kind == 3:
            del content[at:]
        elif kind == 4:
            start = draw.randrange(len(content) + 1)
            content[at : at + draw.randrange(40)] = content[start : start + draw.randrange(40)]
        elif kind == 5 and (digits := re.compile(rb"\d+").search(content, at % 4)):
            content[digits.start() : digits.end()] = b"%d" % extreme
        else:
            at, width = at - at % draw.choice([1, 4]), draw.choice([4, 4, 8])
            content[at : at + width] = (extreme % 256**width).to_bytes(width, "little")
    return bytes(content)


def with_other_opcodes(content, start, draw):
    """Changes whole opcodes of the pickle at `start`, so that it still parses."""
    stream = io.BytesIO(content)
    stream.seek(start)
    starts = [position for _, _, position in pickletools.genops(stream)]
    codes = [content[a:b] for a, b in zip(starts, [*starts[1:], stream.tell()], strict=True)]
    for _ in range(draw.choice([1, 1, 2])):
        at, number = draw.randrange(len(codes)), struct.pack("<I", draw.choice(EXTREMES) % 2**32)
        numbers = [n for n, code in enumerate(codes) if code[:1] in b"KMJ"]
        if numbers and draw.random() < 0.3:
            at = draw.choice(numbers)
        new = [
            draw.choice(codes),
            draw.choice(pickletools.opcodes).code.encode("latin-1"),
            draw.choice([b"J", b"r", b"j", b"X", b"B", b"\x8b"]) + number,
            b"J" + number,
            b"",
        ]
        codes[at : at + draw.choice([0, 1, 1])] = [draw.choice(new)]
    return content[:start] + b"".join(codes) + content[stream.tell() :]


def vector_file(kind, draw):
    if kind == "word2vec":
        return binary_file(end=draw.choice([b"\n", b""]))
    version, labels = draw.choice([0, 11, 12]), draw.choice([(), ["__label__a"]])
    return fasttext_file(WORDS[:5], VECTORS, version=version, labels=labels)


def torch_content(kind):
    if kind == "flair":
        return flairs.saved_model(nout=4)
    shapes = {"weight_ih": (12, 4), "weight_hh": (12, 3), "bias_ih": (12,), "bias_hh": (12,)}
    ends = ("l0", "l0_reverse")
    return {f"{name}_{end}": np.ones(shape) for name, shape in shapes.items() for end in ends}


def damaged_torch_file(path, kind, draw):
    content, container = torch_content(kind), draw.choice(["old", "zip"])
    place = draw.choice(["values", "opcodes", "opcodes", "entry", "file"])
    if place == "values":
        owner = draw.choice([content, content.get("state_dict", content)])
        owner[draw.choice([*owner, "document_delimiter"])] = draw.choice(ODD_VALUES)
    whole = write_torch_file(path, content, container, draw.choice([2, 4])).read_bytes()
    if place == "values":
        return whole
    if container == "old" and place == "opcodes":
        stream = io.BytesIO(whole)
        for _ in range(draw.choice([2, 3, 3, 3, 3, 4])):  # the fourth pickle is the model
            list(pickletools.genops(stream))
        start = stream.tell()
        return with_other_opcodes(whole, start, draw)
    if container == "old" or place == "file":
        return mutated(whole, draw)
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    name = "model/data.pkl"
    if place == "opcodes":
        entries[name] = with_other_opcodes(entries[name], 0, draw)
    else:
        name = draw.choice([name, draw.choice(list(entries))])
        entries[name] = mutated(entries[name], draw)
    return zipped(entries)


def zipped(entries):
    """With true checksums, which would otherwise stop most damage early."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, entry in entries.items():
            archive.writestr(zipfile.ZipInfo(name), entry)
    return content.getvalue()


def damaged_file(path, kind, draw):
    if kind in ("flair", "cove"):
        content = damaged_torch_file(path, kind, draw)
    elif draw.random() < 0.1:
        return mutated(gzip.compress(vector_file(kind, draw), mtime=0), draw)
    else:
        content = mutated(vector_file(kind, draw), draw)
    is_wrapped = draw.random() < (0.03 if kind in ("flair", "cove") else 0.3)
    return gzip.compress(content, mtime=0) if is_wrapped else content


def opened(path, kind, **options):
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        model = jaxpt.load(f"{path}+{path.parent / 'words'}" if kind == "cove" else path, **options)
    except jaxpt.UserError as error:
        if isinstance(error.__context__, MemoryError):
            raise
        return "refused"
    arrays = [model.vectors] if isinstance(model, jaxpt.WordVectors) else model.weights().values()
    assert all(np.isfinite(array).all() for array in arrays)
    return "opened"


def cap_memory(path):
    """Once a sound file of each kind has opened, and with it the libraries and their threads."""
    (path.parent / "words").write_bytes(binary_file())
    for kind in ("flair", "cove"):
        assert opened(write_torch_file(path, torch_content(kind)), kind) == "opened"
    for content in (fasttext_file(WORDS[:5], VECTORS), b"a 1 2\nb 3 4\n"):
        path.write_bytes(content)
        assert opened(path, "vectors") == "opened"
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
    cap = pages * resource.getpagesize() + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))


def run_case(path, number):
    draw = random.Random(number)
    kind, options = draw.choice(["word2vec", "fasttext", "flair", "cove"]), {}
    if kind in ("word2vec", "fasttext"):
        options = {"lenient": draw.random() < 0.5, "max_words": draw.choice([None, None, 2])}
    path.write_bytes(damaged_file(path, kind, draw))
    return f"{kind} {opened(path, kind, **options)}"


def main(folder, first, count, *crafted):
    path, outcomes = pathlib.Path(folder) / "case", collections.Counter()
    cap_memory(path)
    warnings.simplefilter("error", RuntimeWarning)
    for number in range(int(first), int(first) + int(count)):
        print("case", number, file=sys.stderr)
        outcomes[run_case(path, number)] += 1
    for name in crafted:
        print("case", name, file=sys.stderr)
        path.write_bytes(zipped({"model/data.pkl": CRAFTED[name][0]}))
        outcomes[f"crafted {opened(path, name)}"] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
