"""Telling the checks in a test's source, and rewriting them so that each can fail and is counted."""

import ast
from typing import Any

_PREDICATES = ("all", "any", "isclose", "isinstance")
_BROAD = {"Exception", "BaseException", "AssertionError"}


def names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def _called(node: ast.AST | None) -> str:
    return str(getattr(node.func, "attr", getattr(node.func, "id", ""))) if isinstance(node, ast.Call) else ""


def _conditions(node: ast.expr | None) -> list[ast.expr]:
    """What an expression that stands by itself means to hold: `a == b`, `print(a == b)` or `a == b, "why"`."""
    if isinstance(node, ast.Tuple):
        return [condition for part in node.elts for condition in _conditions(part)]
    if isinstance(node, ast.Call) and _called(node) == "print":
        return [condition for part in node.args for condition in _conditions(part)]
    inner = node.values[-1] if isinstance(node, ast.BoolOp) else node
    is_negation = isinstance(getattr(inner, "op", None), ast.Not)
    return [node] if node and (isinstance(inner, ast.Compare) or is_negation or _called(inner) in _PREDICATES) else []


def _always_fails(node: ast.AST) -> bool:
    if isinstance(node, ast.Assert):
        return isinstance(node.test, ast.Constant) and not node.test.value
    return isinstance(node, ast.Raise) or (isinstance(node, ast.Expr) and _called(node.value) == "fail")


def is_check(node: ast.AST) -> bool:
    """Whether a piece of a test can tell a wrong solution from a right one."""
    if isinstance(node, ast.Call):
        return _called(node).startswith("assert") or _called(node) == "raises"
    if isinstance(node, ast.Assert):
        ways = node.test.values if isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.Or) else []
        return bool(names_in(node.test)) and not any(isinstance(way, ast.Constant) and way.value for way in ways)
    if isinstance(node, ast.If | ast.Try):
        return any(map(_always_fails, ast.walk(node)))
    return isinstance(node, ast.Expr | ast.Return) and bool(_conditions(node.value))


def holds_check(*trees: ast.AST) -> bool:
    return any(is_check(node) for tree in trees for node in ast.walk(tree))


def _swallows(handler: ast.ExceptHandler) -> bool:
    is_broad = handler.type is None or bool(names_in(handler.type) & _BROAD)
    return is_broad and not any(is_check(node) or _always_fails(node) for node in ast.walk(handler))


class Binding(ast.NodeTransformer):
    """Makes each check bind as its author meant it to, and notes in `__checked__` that one was reached."""

    def visit(self, node: ast.AST) -> Any:
        header = [i.context_expr for i in node.items] if isinstance(node, ast.With) else [getattr(node, "value", node)]
        checks = isinstance(node, ast.stmt) and (is_check(node) or any(is_check(part) for part in header if part))
        if isinstance(node, ast.Try):
            self._let_failures_out(node)
        self.generic_visit(node)
        if isinstance(node, ast.Assert) and isinstance(node.test, ast.Tuple) and node.test.elts:
            node.test = node.test.elts[0]
        elif isinstance(node, ast.Expr) and (conditions := _conditions(node.value)):
            node = ast.copy_location(ast.Assert(ast.BoolOp(ast.And(), [*conditions, ast.Constant(True)])), node)
        return [*ast.parse("__checked__.append(1)").body, node] if checks else node

    def _let_failures_out(self, attempt: ast.Try) -> None:
        swallowing = [handler for handler in attempt.handlers if _swallows(handler)]
        if swallowing and len(attempt.body) > 1 and _always_fails(attempt.body[-1]):  # it expects an error
            attempt.orelse.insert(0, attempt.body.pop())
        elif holds_check(*attempt.body):
            for handler in swallowing:
                handler.body = [ast.Raise()]


def uncalled(trees: list[ast.Module]) -> list[str]:
    """Functions that hold checks, that nothing calls, and that take nothing or the function to test."""
    used = {name for tree in trees for name in names_in(tree)}
    functions = (node for tree in trees for node in tree.body if isinstance(node, ast.FunctionDef))
    return [
        function.name
        for function in functions
        if function.name not in used and not function.decorator_list and holds_check(function)
        if {parameter.arg for parameter in function.args.args} <= {*map(_called, ast.walk(function))}
    ]
