"""Reading Python source without running it."""

import ast
import re
import textwrap
import warnings
from contextlib import suppress

MAX_SOURCE_CHARS = 100_000
_FENCED = re.compile(
    r"(```|~~~)[ \t]{0,3}([\w+#-]{0,20})[^\n`]{0,80}\n(.*?)(?:^[ \t]{0,40}\1|\1[ \t]{0,40}$|\Z)",
    re.DOTALL | re.MULTILINE,
)
_TAGGED = re.compile(r"</?(?:answer|code|solution)>")
_DEFINES = re.compile(r"^(?:async def|def|class) (?!test|Test|main\b)|^\w+ = lambda\b", re.MULTILINE)
_READS = re.compile(r"\binput\(|\bstdin\b|\bopen\(0\)")
_PRINTS = re.compile(r"\bprint\(|\bstdout\b")
_DECLARATIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_ASSIGNMENTS = (ast.Assign, ast.AnnAssign)


def parse(source: str) -> ast.Module | None:
    if len(source) > MAX_SOURCE_CHARS:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def extract_code(response: str, script: bool = False) -> str:
    """The code in a response, or all of it if it has no block.

    The main block is the last that defines something; for a `script`, the last that reads or prints. The other blocks
    give their imports, definitions and constants, but not their examples of use.
    """
    found = _FENCED.findall(response[-MAX_SOURCE_CHARS:])
    blocks = [textwrap.dedent(code) for _, language, code in found if re.fullmatch("(?i)(py(thon)?3?)?", language)]
    if not blocks:
        parts = _TAGGED.split(response)
        return textwrap.dedent(parts[-2]).strip() if len(parts) > 2 and not parse(response) else response
    signs = [(_READS, _PRINTS), (_READS,), (_PRINTS,), (_DEFINES,)] if script else [(_DEFINES,), (_PRINTS,)]
    hits = ([p for p, block in enumerate(blocks) if all(s.search(block) for s in sign)] for sign in signs)
    main = next(filter(None, hits), range(len(blocks)))[-1]
    while script and main + 1 < len(blocks) and not _is_program(blocks[main]):  # it is told in parts
        part = blocks.pop(main + 1)
        blocks[main] += f"\n{part}" if parse(part) else ""
    others = [source for block in blocks[:main] for source in _declarations(block, calls=True)]
    others += [source for block in blocks[main + 1 :] for source in _declarations(block, calls=False)]
    # An example may assign from names that only its dropped lines defined, so each statement may fail by itself.
    guarded = [
        f"try:\n{textwrap.indent(source, ' ')}\nexcept Exception:\n pass"
        for source in others
        if "__future__" not in source
    ]
    future, rest = re.match(r"(?s)(.*\bfrom __future__ [^\n]*\n)?(.*)", blocks[main]).groups("")  # type: ignore[union-attr]
    return future + "".join(f"{source}\n" for source in guarded) + rest


def _is_program(block: str) -> bool:
    tree = parse(block)
    runs = tree and not all(isinstance(node, _DECLARATIONS + _ASSIGNMENTS) for node in tree.body)
    return bool(runs and _PRINTS.search(block))


def _declarations(block: str, calls: bool) -> list[str]:
    """With `calls`, also the assignments that call something."""

    def is_constant(node: ast.stmt) -> bool:
        is_plain = calls or not any(isinstance(part, ast.Call) for part in ast.walk(node))
        return isinstance(node, _ASSIGNMENTS) and is_plain and not reads

    tree = parse(block)
    reads, body = _READS.search(block), tree.body if tree else []
    with suppress(RecursionError):
        return [ast.unparse(node) for node in body if isinstance(node, _DECLARATIONS) or is_constant(node)]
    return []


def ends_statement(response: str) -> bool:
    """Whether a partial response stops between statements, and not inside brackets, a string or a continued line."""
    parts = response.split("```")
    if len(parts) % 2 and (len(parts) > 1 or not re.match(r"\s*(?:def|class|import|from) ", response)):
        return True  # in prose
    code = parts[-1].partition("\n")[2] if len(parts) > 1 else response
    if code.rstrip().endswith("\\"):
        return False
    depth = 0
    for match in re.finditer(
        r"#.*|('''|\"\"\")(?s:.*?)(\1|\Z)|'(?:\\.|[^'\\\n])*'|\"(?:\\.|[^\"\\\n])*\"|[][(){}]", code
    ):
        if match[1] and not match[2]:
            return False
        depth += (match[0] in "([{") - (match[0] in ")]}")
    return depth <= 0


def single_function(source: str) -> str | None:
    """The name of the one function that the source defines, if it holds nothing else but imports."""
    tree = parse(source)
    body = [node for node in tree.body if not isinstance(node, ast.Import | ast.ImportFrom)] if tree else []
    return body[0].name if len(body) == 1 and isinstance(body[0], ast.FunctionDef) else None


def canonical_code(source: str) -> str:
    """The syntax tree without its author's names, comments, docstrings, annotations and formatting."""
    tree = parse(source)
    if tree is None:
        return " ".join(source.split())
    nodes = list(ast.walk(tree))
    own = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    names: dict[str, str] = {}
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Module) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
        for annotation in ("annotation", "returns"):
            if isinstance(node, ast.arg | ast.FunctionDef) and hasattr(node, annotation):
                setattr(node, annotation, None)
        for attribute in ("id", "arg", "name"):
            if (name := getattr(node, attribute, None)) in own and not isinstance(node, ast.alias):
                setattr(node, attribute, names.setdefault(name, f"name{len(names)}"))
    return ast.dump(tree)
