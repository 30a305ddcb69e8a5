"""A few conveniences for writing LLVM vector code."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir
from numba.core import cgutils

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()


class VectorBuilder(ir.IRBuilder):
    """Addresses are 64-bit integers, and a Python number stands for a constant in every lane."""

    def at(self, address: ir.Value, *terms: int | tuple[ir.Value, ir.Value | int]) -> ir.Value:
        """`address` plus each term, which is a number of bytes or an index and its stride."""
        pointer = self.inttoptr(address, I8.as_pointer()) if address.type == I64 else address
        for term in terms:
            if isinstance(term, int):
                pointer = self.gep(pointer, [I64(term)])
            else:
                index, stride = term
                pointer = self.gep(pointer, [self.mul(index, I64(stride) if isinstance(stride, int) else stride)])
        return pointer

    def read(self, pointer: ir.Value, element: ir.Type, count: int | None = None) -> ir.Value:
        kind = element if count is None else ir.VectorType(element, count)
        return self.load(self.bitcast(pointer, kind.as_pointer()), align=1)

    def write(self, pointer: ir.Value, value: ir.Value) -> None:
        self.store(value, self.bitcast(pointer, value.type.as_pointer()), align=1)

    def splat(self, value: ir.Value, count: int) -> ir.Value:
        single = self.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
        return self.pick(single, [0] * count)

    def pick(self, vector: ir.Value, lanes: Sequence[int]) -> ir.Value:
        return self.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(list(lanes)))

    def reinterpret(self, vector: ir.Value, element: ir.Type) -> ir.Value:
        """The same bits, as a vector of another element."""
        return self.bitcast(
            vector, ir.VectorType(element, vector.type.count * _bits(vector.type.element) // _bits(element))
        )

    def intrinsic(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(cgutils.get_or_insert_function(self.module, kind, f"llvm.{name}"), arguments)

    def multiply_add(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        """a × b + c in float32, rounded once."""
        return self.intrinsic(f"fma.v{a.type.count}f32", a.type, a, b, c)

    def total(self, integers: ir.Value) -> ir.Value:
        return self.intrinsic(f"vector.reduce.add.v{integers.type.count}i32", I32, integers)

    def prefetch(self, pointer: ir.Value, level: int) -> None:
        """Starts to bring a line into the cache of that level."""
        to_read, locality, is_data = I32(0), I32(4 - level), I32(1)
        self.intrinsic("prefetch.p0", ir.VoidType(), pointer, to_read, locality, is_data)

    def room(self, size: int) -> ir.Value:
        """So many bytes on the stack, from the start of a cache line. Take it before any loop."""
        memory = self.alloca(I8, size)
        memory.align = 64
        # Once assembly has seen the address, LLVM keeps what is stored there in memory, as `barrier` needs.
        self.asm(ir.FunctionType(ir.VoidType(), [memory.type]), "", "r", [memory], side_effect=True)
        return memory

    def pin(self, value: ir.Value, constraint: str) -> ir.Value:
        """No instruction, but LLVM cannot move work across it. Left free, it loads far ahead and spills registers."""
        kind = ir.FunctionType(value.type, [value.type])
        return self.asm(kind, "", f"={constraint},0,~{{memory}}", [value], side_effect=True)

    def barrier(self) -> None:
        """No instruction, but what was read or written before is read again after it, and frees its register."""
        self.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def cover(self, count: ir.Value, most: int) -> Iterator[tuple[ir.Value, int]]:
        """A loop over `count` items, `most` at a time and then the rest. Its body is emitted once for each size.

        It yields the first item and the size.
        """
        before, head, after = self.block, self.append_basic_block("cover"), self.append_basic_block("after")
        self.branch(head)
        self.position_at_end(head)
        first = self.phi(I64)
        first.add_incoming(I64(0), before)
        bodies = {size: self.append_basic_block(f"size{size}") for size in range(1, most + 1)}
        left = self.sub(count, first)
        switch = self.switch(left, bodies[most])
        for size, body in bodies.items():
            self.position_at_end(body)
            yield first, size
            if size < most:
                switch.add_case(I64(size), body)
                self.branch(after)
            else:
                first.add_incoming(self.add(first, I64(most)), self.block)
                self.cbranch(self.icmp_signed(">", left, I64(most)), head, after)
        self.position_at_end(after)

    @contextmanager
    def repeat(self, count: ir.Value | int) -> Iterator[ir.Value]:
        """A loop that runs `count` times, which is at least once. It yields the index."""
        before, body = self.block, self.append_basic_block("loop")
        self.branch(body)
        self.position_at_end(body)
        index = self.phi(I64)
        index.add_incoming(I64(0), before)
        yield index
        following, after = self.add(index, I64(1)), self.append_basic_block("after")
        index.add_incoming(following, self.block)
        self.cbranch(self.icmp_signed("<", following, I64(count) if isinstance(count, int) else count), body, after)
        self.position_at_end(after)


def like(vector: ir.Value, element: ir.Type) -> ir.VectorType:
    """The type of as many lanes of another element."""
    return ir.VectorType(element, vector.type.count)


def each(vector: ir.Value, number: float) -> ir.Constant:
    """A constant of the type of `vector`, with `number` in every lane."""
    return vector.type([number] * vector.type.count)


def _bits(element: ir.Type) -> int:
    return element.width if isinstance(element, ir.IntType) else {F16: 16, F32: 32}[element]
