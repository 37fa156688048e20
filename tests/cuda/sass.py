"""A kernel's machine code for an H100, as NVIDIA's disassembler lists it."""

import importlib.metadata
import re
import subprocess
import tempfile
from typing import NamedTuple

from tests.cuda import nvrtc


class Instruction(NamedTuple):
    name: str
    target: int | None
    """For a branch, the index of the instruction that it goes to."""


def instructions(source, kernel):
    cubin = nvrtc.compile_for("sm_90", source).cubin
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    (program,) = (x.locate() for x in files if x.name == "nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.check_output([program, "--print-code", file.name], text=True)
    code = listing.partition(f"\n.text.{kernel}:")[2].partition("//-----")[0]
    lines, labels = [], {}
    for label, name, rest in re.findall(r"(?m)^(\S+):|\*/ +(?:@\S+ )?(\S+)(.*);", code):
        if label:
            labels[label] = len(lines)
        else:
            lines.append((name, re.search(r"`\((.*)\)", rest) if name.startswith("BRA") else None))
    return [Instruction(name, target and labels[target[1]]) for name, target in lines]


def _loops_with_wide_loads(code):
    loops = [code[x.target : end + 1] for end, x in enumerate(code) if x.target is not None]
    return sorted(filter(wide_loads, loops), key=len)


def main_loop(code):
    """The innermost loop that loads 128 bits at a time."""
    return _loops_with_wide_loads(code)[0]


def loop_over_rows(code):
    """The loop around that one."""
    return _loops_with_wide_loads(code)[1]


def wide_loads(code):
    return sum(x.name.startswith("LDG") and ".128" in x.name for x in code)


def in_float64(code):
    return [x for x in code if re.match(r"D(ADD|MUL|FMA|SETP|MNMX)|.*\.F64", x.name)]
