"""Rules for the source that ruff has no check for."""

import ast
from collections import defaultdict

import pytest

from support import ROOT

MODULES = {
    str(path.relative_to(ROOT)): ast.parse(path.read_text(encoding="utf-8"))
    for folder in ("tensorgen", "workers/tensorgen_workers")
    for path in sorted((ROOT / folder).rglob("*.py"))
}


def places_where(rule):
    return [f"{path}:{node.lineno}" for path, module in MODULES.items() for node in ast.walk(module) if rule(node)]


def is_undocumented_class(node):
    return isinstance(node, ast.ClassDef) and not ast.get_docstring(node)


def hides_an_if_in_a_loop_header(node):
    return isinstance(node, ast.For) and isinstance(node.iter, ast.IfExp | ast.BoolOp)


def multiplies_by_a_truth_value(node):
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)):
        return False
    operands = node.left, node.right
    if any(map(is_words, operands)):
        return True
    return any(map(is_text_or_sequence, operands)) and any(map(is_truth_value, operands))


def is_words(node):
    """One character may be repeated, as in an indent. Longer text is only ever multiplied to leave it out."""
    return isinstance(node, ast.JoinedStr) or (is_text(node) and len(set(node.value)) > 1)


def is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def is_text_or_sequence(node):
    return is_text(node) or isinstance(node, ast.List | ast.Tuple)


def is_truth_value(node):
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id in {"bool", "any", "all", "isinstance"}
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.op, ast.Not)
    return isinstance(node, ast.Compare | ast.BoolOp)


def test_no_two_classes_share_a_name():
    paths = defaultdict(list)
    for path, module in MODULES.items():
        for node in ast.walk(module):
            if isinstance(node, ast.ClassDef):
                paths[node.name.lstrip("_")].append(path)
    assert {name: found for name, found in paths.items() if len(found) > 1} == {}


def test_every_module_has_a_docstring():
    assert [path for path, module in MODULES.items() if not ast.get_docstring(module)] == []


@pytest.mark.parametrize(
    ("rule", "example"),
    [
        (is_undocumented_class, "class Reader: pass"),
        (hides_an_if_in_a_loop_header, "for row in rows if failed else (): pass"),
        (multiplies_by_a_truth_value, "'after transform ' * transformed"),
        (multiplies_by_a_truth_value, "[column] * (name == 'id')"),
    ],
)
def test_the_source_keeps_a_rule(rule, example):
    assert any(map(rule, ast.walk(ast.parse(example))))
    assert places_where(rule) == []
