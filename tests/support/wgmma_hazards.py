"""Finds machine code that overwrites a register while an asynchronous wgmma may still be reading it.

ptxas 12.9, which Triton 3.8 uses for Hopper, can emit that, and the product is then silently wrong.
"""

import re

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?([A-Z][\w.]*) ?(.*?) ?;")
# A thread holds its part of the left matrix in so many registers.
OPERAND_REGISTERS = 4


def hazards(sass):
    """Pairs of instructions: a product that reads registers, and a write to one of them before the wait for it."""
    code = [(int(address, 16), *rest) for address, *rest in INSTRUCTION.findall(sass)]
    index_of, found = {address: index for index, (address, *_) in enumerate(code)}, []
    for start, (_, _, name, operands) in enumerate(code):
        if not (name.split(".")[0].endswith("GMMA") and (left := re.match(r"R\d+, R(\d+)", operands))):
            continue
        read = set(range(int(left[1]), int(left[1]) + OPERAND_REGISTERS))
        # A path counts the groups of products that have been committed, from this one's on.
        paths, seen = [(start + 1, int("gsb0" in operands))], set()
        while paths:
            index, groups = path = paths.pop()
            if path in seen or index == len(code):
                continue
            seen.add(path)
            _, condition, other, its_operands = code[index]
            if other.startswith("WARPGROUP.DEPBAR") and int(its_operands.split()[-1], 16) < groups:
                continue
            if read & written(other, its_operands):
                found.append((f"{name} {operands}", f"{other} {its_operands}"))
                continue
            groups = min(8, groups + ("GMMA" in other and "gsb0" in its_operands))
            if other.startswith("BRA"):
                paths.append((index_of[int(its_operands.split()[-1], 16)], groups))
            if condition or "," in its_operands or not other.startswith(("BRA", "EXIT")):
                paths.append((index + 1, groups))
    return found


def written(name, operands):
    if not (first := re.match(r"(?:P\w+, )?R(\d+)\b" if name.startswith(("SHFL", "LOP3")) else r"R(\d+)\b", operands)):
        return set()
    is_wide = re.search(r"\.(64|WIDE)\b", name) or name == "CS2R" or (name.startswith("LDSM") and name.endswith(".2"))
    count = 4 if ".128" in name or (name.startswith("LDSM") and name.endswith(".4")) else 2 if is_wide else 1
    return set(range(int(first[1]), int(first[1]) + count))
