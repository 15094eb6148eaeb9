"""The `calculator` tool. It walks the syntax tree, and evaluates nothing but numbers."""

import ast
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Annotated, Any

from pydantic import Field

from protolink_bus.errors import ToolError
from protolink_bus.tools.tool import Tool

MAX_DIGITS = 300
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def _calculate(expression: Annotated[str, Field(max_length=1000)]) -> dict[str, Any]:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers, brackets and + - * / // % **, such as (2 + 3) ** 2 / 7.
    """
    try:
        result = _evaluate(ast.parse(" ".join(expression.split()), mode="eval").body)
    except ZeroDivisionError:
        raise ToolError("The expression divides by zero.") from None
    except OverflowError:
        raise ToolError(f"The numbers must stay between 1e-{MAX_DIGITS} and 1e{MAX_DIGITS} in size.") from None
    except (RecursionError, MemoryError):
        raise ToolError("The expression is nested too deeply.") from None
    except (SyntaxError, ValueError):
        raise ToolError("Only numbers, brackets and + - * / // % ** are allowed. A power is **, not ^.") from None
    return {
        "expression": expression,
        "result": int(result) if isinstance(result, Fraction) and result.denominator == 1 else float(result),
    }


def _evaluate(node: ast.AST) -> Fraction | float:
    """Fractions keep decimals exact, so that 0.1 + 0.2 is 0.3. A float stands for a rounded result."""
    value: Fraction | float
    match node:
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            value = number if number == math.inf else Fraction(repr(number))
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate(operand))
        case ast.BinOp(left, ast.Pow(), right):
            value = _power(_evaluate(left), _evaluate(right))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate(left), _evaluate(right))
        case _:
            raise SyntaxError
    if value and not 10.0**-MAX_DIGITS <= abs(value) <= 10**MAX_DIGITS:
        raise OverflowError
    value = Fraction(value) if isinstance(value, int) else value
    return float(value) if isinstance(value, Fraction) and _bits(value) > 10_000 else value


def _power(base: Fraction | float, exponent: Fraction | float) -> Fraction | float:
    if base < 0 and exponent % 1:
        raise ToolError("A fractional power of a negative number is not a real number.")
    if isinstance(base, Fraction) and not exponent % 1 and _bits(base) * abs(int(exponent)) <= 10_000:
        return base ** int(exponent)
    rounded: float = float(base) ** float(exponent)
    if base and not rounded:
        raise OverflowError
    return rounded


def _bits(number: Fraction) -> int:
    return number.numerator.bit_length() + number.denominator.bit_length()


calculator = Tool(_calculate, name="calculator", idempotent=True)
"""A tool that evaluates an arithmetic expression: `calculator(expression)`."""
