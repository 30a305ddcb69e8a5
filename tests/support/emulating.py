"""Stand-ins for the instructions of other CPUs."""

import re

from foredraft.models.backends.cpu import machine
from foredraft.models.backends.cpu.vectors import I8, I32, VectorBuilder, each, like


class Emulating(VectorBuilder):
    """Writes other CPUs' instructions in plain LLVM, as their makers' manuals define them."""

    def pin(self, value, constraint):
        return value  # It names registers that are not here.

    def intrinsic(self, name, result, *arguments):
        if re.search("vpdpbusd|sdot", name):
            total, first, second = arguments[0], *(self.reinterpret(x, I8) for x in arguments[1:])
            widen_first = self.sext if "sdot" in name else self.zext
            products = self.mul(widen_first(first, like(first, I32)), self.sext(second, like(second, I32)))
            for place in range(4):
                total = self.add(total, self.pick(products, range(place, products.type.count, 4)))
            return total
        if re.search("pshuf.b.512|tbl1", name):  # Both look within their own 16 bytes.
            table, codes = arguments
            found = result(None)
            for code in range(16):
                entries = self.pick(table, [lane - lane % 16 + code for lane in range(result.count)])
                found = self.select(self.icmp_unsigned("==", codes, each(codes, code)), entries, found)
            return found
        if "pshuf.b" in name and "+avx2" not in machine.FEATURES:
            return self.intrinsic("tbl1", result, *arguments)
        return super().intrinsic(name, result, *arguments)
