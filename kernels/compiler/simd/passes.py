"""Takes one function through the few of Numba's passes that the kernel language needs: to SSA form, types and LLVM."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import llvmlite.ir
from numba import types
from numba.core import analysis, bytecode, errors, interpreter, ir, ir_utils, lowering, ssa, typed_passes

from numkern.kernels.compiler.simd.contexts import target


class Typed(NamedTuple):
    body: Any  # Numba's IR
    args: Sequence[Any]
    variables: Any  # their types
    result: Any
    calls: Any  # their signatures


def _in_ssa_form(function: Callable[..., Any]) -> Any:
    identity = bytecode.FunctionIdentity.from_function(function)
    body = ssa.reconstruct_ssa(interpreter.Interpreter(identity).interpret(bytecode.ByteCode(identity)))
    body._definitions = ir_utils.build_definitions(body.blocks)
    return body


def typed(function: Callable[..., Any], args: Sequence[Any]) -> Typed:
    body, context = _in_ssa_form(function), target()
    return Typed(body, args, *typed_passes.type_inference_stage(context.typing_context, context, body, args, None)[:3])


class Lowering(lowering.Lower):
    """Nothing counts references, so a variable in SSA form needs no memory: it is one of LLVM's values."""

    def __init__(self, source: Typed, function: llvmlite.ir.Function) -> None:
        self.context, self.function, self.func_ir = target(), function, source.body
        self.fndesc = SimpleNamespace(typemap=source.variables, calltypes=source.calls, restype=source.result)
        self.fnargs = function.args
        self._values: dict[str, Any] = {}

    def lower(self) -> None:
        blocks = self.func_ir.blocks
        order = analysis.compute_cfg_from_blocks(blocks).topo_order() if len(blocks) > 1 else list(blocks)
        self.builder = llvmlite.ir.IRBuilder(self.function.append_basic_block())
        self._starts = {label: self.function.append_basic_block() for label in order}
        self.builder.branch(self._starts[order[0]])
        self._phis: list[tuple[Any, ir.Assign]] = []
        ends = {}
        for label in order:
            self.builder.position_at_end(self._starts[label])
            for statement in blocks[label].body:
                self.loc = statement.loc
                try:
                    self._statement(statement)
                except NotImplementedError as error:
                    raise errors.LoweringError(f"kernels cannot do this: {error}", loc=self.loc) from error
            ends[label] = self.builder.block
        for phi, statement in self._phis:
            kind = self.typeof(statement.target.name)
            for variable, label in zip(statement.value.incoming_values, statement.value.incoming_blocks, strict=True):
                self.builder.position_before(ends[label].terminator)
                phi.add_incoming(
                    phi.type(None) if variable is ir.UNDEFINED else self._cast_var(variable, kind), ends[label]
                )

    def _statement(self, statement: Any) -> None:
        builder = self.builder
        if isinstance(statement, ir.Assign):
            name, kind = statement.target.name, self.typeof(statement.target.name)
            if isinstance(statement.value, ir.Expr) and statement.value.op == "phi":
                self._values[name] = builder.phi(self.context.get_value_type(kind))
                self._phis.append((self._values[name], statement))
            else:
                self._values[name] = self.lower_assign(kind, statement)
        elif isinstance(statement, ir.SetItem):
            self.lower_setitem(statement.target, statement.index, statement.value, self.fndesc.calltypes[statement])
        elif isinstance(statement, ir.Branch):
            condition = self._cast_var(statement.cond, types.boolean)
            builder.cbranch(condition, self._starts[statement.truebr], self._starts[statement.falsebr])
        elif isinstance(statement, ir.Jump):
            builder.branch(self._starts[statement.target])
        elif isinstance(statement, ir.Return):
            self.context.call_conv.return_value(builder, self.loadvar(statement.value.name))
        else:
            raise NotImplementedError(statement)

    def loadvar(self, name: str) -> Any:
        return self._values[name]

    def lower_binop(self, kind: Any, expression: Any, operator: Any) -> Any:
        """Numba's first looks for forms that take a constant, which costs three more searches."""
        typing = self.context.typing_context
        function = typing.resolve_value_type(operator)
        signature = typing.resolve_function_type(function, self.fndesc.calltypes[expression].args, {})
        emit = self.context.get_function(function, signature)
        result = emit(self.builder, list(map(self._cast_var, (expression.lhs, expression.rhs), signature.args)))
        return self.context.cast(self.builder, result, signature.return_type, kind)

    def debug_print(self, message: str) -> None:
        pass
