"""Cuts long chains of bindings, over which TVM would take exponential time.

Several of its passes and code generators expand each variable into its value, and a value that uses
the last variable twice doubles the work. None of them looks through memory.
"""

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir.transform import Pass


def cut_chains(limit: int, scope: str) -> Pass:
    """A pass that stores and reloads each value that would expand to more than `limit` variables.

    The cell is in the memory `scope`. LLVM and the GPUs' compilers make it a register again.
    """
    zero, one = tirx.const(0, "int32"), tirx.const(1, "int32")
    on_stack = {"disable_lower_builtin": tirx.const(True, "bool")}

    @tirx.transform.prim_func_pass(opt_level=0)
    def cut(func: tirx.PrimFunc, module: tvm.IRModule, context: object) -> tirx.PrimFunc:
        sizes: dict[tirx.Var, int] = {}

        def rewrite(binding: tirx.Bind) -> tirx.Stmt:
            var, uses = binding.var, list[tirx.Var]()
            tvm_ffi.structural_walk(binding.value, (tirx.Var, uses.append))
            size = sum(sizes.get(each, 1) for each in uses)
            if size <= limit or not _fits_a_cell(var):
                sizes[var] = max(size, 1)
                return binding
            cell = tirx.decl_buffer((one,), var.ty.dtype, scope=scope, layout=None)
            store, load = tirx.BufferStore(cell, binding.value, [zero]), tirx.Bind(var, cell[zero])
            return tirx.SeqStmt([tirx.AllocBuffer(cell, on_stack), store, load])

        return func.with_body(tvm_ffi.structural_map(func.body, (tirx.Bind, rewrite)))

    return cut


def _fits_a_cell(var: tirx.Var) -> bool:
    """Whether it is a number, and not a pointer or a mask."""
    return isinstance(var.ty, tvm.ir.PrimType) and not str(var.ty.dtype).startswith("bool")
