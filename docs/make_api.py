"""Writes docs/api.md from signatures and docstrings: `python docs/make_api.py`.

It reads the source and imports none of it, so every Python and torch gives the same page.
"""

import ast
import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
PACKAGE = "attn_dispatch"
WIDTH = 100

GUIDES = {
    "": "ops.md",
    "patterns": "patterns.md",
    "distributed": "distributed.md",
    "compat.diffusers": "diffusers.md",
    "compat.transformers": "transformers.md",
    "compat.fastvideo": "migration.md#fastvideo",
    "compat.floydnet": "migration.md#floydnet",
    "compat.torch_npu": "migration.md#torch_npu",
    "compat.xformers": "migration.md#xformers",
    "plugin": "plugins.md",
    "schedules": "plugins.md#what-a-kernel-receives",
    "dropout": "plugins.md#what-a-kernel-receives",
    "testing": "plugins.md#the-conformance-suite",
}
"""The public modules in the page's order, each with its guide."""

INTERNAL = {
    "Backend": "kernels_by_id",
    "Choice": "tuning",
    "Handle": "__init__",
    "OpSpec": "parameters positional result_flags requires names result_shape new_result "
    "needs_no_kernel misfit",
    "Verdict": "kernel rank suits_device broken identity timing label",
}
"""Members of public classes that only the package itself uses."""

INTRODUCTION = """\
# API reference

<!-- Written by docs/make_api.py. Edit the docstrings, then run it. -->

Every [public name](architecture.md#what-is-public), with its signature and docstring. `ad` is
`attn_dispatch`. Plugins import `schedules` and `dropout` from `attn_dispatch.plugin`. The ops' page
defines [the terms and the letters in shapes](ops.md#terms).
"""

Function = ast.FunctionDef


class Source(NamedTuple):
    module: str
    lines: list[str]
    tree: ast.Module

    def code(self, node: ast.AST) -> str:
        """The node as it was written, on one line."""
        lines = [line.encode() for line in self.lines[node.lineno - 1 : node.end_lineno]]
        lines[-1] = lines[-1][: node.end_col_offset]
        words = " ".join(b" ".join(lines)[node.col_offset :].decode().split())
        return re.sub(r"(?<=[\[(]) |,? (?=[\])])", "", words)


class Member(NamedTuple):
    name: str
    node: ast.stmt
    doc: str
    source: Source


@functools.cache
def read(module: str) -> Source:
    path = ROOT / module.replace(".", "/")
    text = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8")
    return Source(module, text.splitlines(), ast.parse(text))


def members(body: list[ast.stmt], source: Source) -> dict[str, Member]:
    """What a module or class defines. A variable's docstring is the string that follows it."""
    found = {}
    for node, after in itertools.pairwise([*body, None]):
        if isinstance(node, Function | ast.ClassDef):
            found[node.name] = Member(node.name, node, ast.get_docstring(node) or "", source)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            follows = isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
            doc = inspect.cleandoc(after.value.value) if follows else ""
            found[name] = Member(name, node, doc, source)
    return found


def find(module: str, name: str) -> Member | None:
    """The definition of a name, through any imports. None for a module or another package's."""
    source = read(module)
    if own := members(source.tree.body, source).get(name):
        return own
    for node in source.tree.body:
        ours = isinstance(node, ast.ImportFrom) and node.module.startswith(PACKAGE)
        if ours and name in (alias.name for alias in node.names):
            return find(node.module, name)
    return None


def decorated(node: ast.stmt, word: str) -> bool:
    return any(word in ast.unparse(each) for each in getattr(node, "decorator_list", ()))


def signature(name: str, node: Function, source: Source, width: int | None = None) -> str:
    def parameter(arg: ast.arg, default: ast.expr | None = None) -> str:
        return source.code(arg) + (f" = {source.code(default)}" if default else "")

    args = node.args
    positional = [*args.posonlyargs, *args.args]
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    parts = list(map(parameter, positional, defaults))
    if args.posonlyargs:
        parts.insert(len(args.posonlyargs), "/")
    if args.vararg or args.kwonlyargs:
        parts.append("*" + (parameter(args.vararg) if args.vararg else ""))
    parts += map(parameter, args.kwonlyargs, args.kw_defaults)
    if args.kwarg:
        parts.append("**" + parameter(args.kwarg))
    parts = [part for part in parts if part not in ("self", "cls")]
    returns = "" if node.name.startswith("__") else " -> " + source.code(node.returns).strip('"')
    if decorated(node, "contextmanager"):
        returns = returns.replace("Iterator", "ContextManager", 1)
    line = f"{name}({', '.join(parts)}){returns}"
    if width is None or len(line) <= width:
        return line
    lines = ["   "]
    for part in parts:
        if len(lines[-1]) + len(part) + 2 > width:
            lines.append("   ")
        lines[-1] += f" {part},"
    return "\n".join([f"{name}(", *lines, f"){returns}"])


def prose(doc: str) -> str:
    """A docstring as Markdown: "Args:" and "Raises:" become lists, and paths in docs/ links."""

    def section(match: re.Match[str]) -> str:
        title, items = match[1], [" ".join(i.split()) for i in re.split(r"\n(?= {4}\S)", match[2])]
        if title == "Returns":
            return f"**{title}:** {' '.join(items)}\n"
        lines = ["**Raises:**\n"] if title == "Raises" else []
        for names, _, meaning in (item.partition(": ") for item in items):
            lines.append(f"- `{names.replace(', ', '`, `')}`: {meaning}")
        return "\n".join(lines) + "\n"

    doc = re.sub(r"^(Args|Raises|Returns):\n((?: {4}.*\n?)+)", section, doc, flags=re.M)
    return re.sub(r"\bdocs/([\w/]+\.md)(#[\w-]+)?", r"[\1](\1\2)", doc).strip()


def declaration(member: Member) -> str:
    node, code = member.node, member.source.code
    if not isinstance(node, Function):
        plain = re.sub(r"field\(default_factory=dict.*\)", "{}", code(node))
        return re.sub(r"field\(default=(.*), repr=False\)", r"\1", plain)
    if decorated(node, "property"):
        return f"{member.name}: {code(node.returns)}"
    return signature(member.name, node, member.source)


def public_members(owner: Member) -> list[Member]:
    hidden = INTERNAL.get(owner.name, "").split()
    inside = members(owner.node.body, owner.source).values()
    return [member for member in inside if member.name[0] != "_" and member.name not in hidden]


def class_line(member: Member) -> str:
    node, source = member.node, member.source
    bases = ", ".join(map(source.code, node.bases))
    line = f"class {member.name}" + (f"({bases})" if bases else "")
    if decorated(node, "dataclass"):
        return f"{line}  # a dataclass" + (", by keyword only" * decorated(node, "kw_only=True"))
    inside = members(node.body, source)
    maker = inside.get("__init__") or inside.get("__new__")
    if maker and "__init__" not in INTERNAL.get(member.name, ""):
        made = signature(member.name, maker.node, source, WIDTH - len("class "))
        return f"class {made}" + f"  # a subclass of {bases}" * bool(bases)
    return line


def bullet(member: Member) -> str:
    doc = prose(member.doc).replace("\n", "\n  ").replace("  \n", "\n")
    return f"- `{declaration(member)}`" + (f": {doc}" if doc else "")


def entry(member: Member) -> Iterator[str]:
    """The paragraphs on one name."""
    node, is_class = member.node, isinstance(member.node, ast.ClassDef)
    if isinstance(node, Function):
        yield f"```py\n{signature(member.name, node, member.source, WIDTH)}\n```"
    else:
        yield f"```py\n{class_line(member) if is_class else declaration(member)}\n```"
    yield prose(member.doc)
    if is_class:
        yield "\n".join(map(bullet, public_members(member)))


def aliases(member: Member) -> Iterator[Member]:
    """The package's type aliases in the annotations of a name, and in those of its members."""
    if isinstance(member.node, ast.ClassDef):
        for each in public_members(member):
            yield from aliases(each)
        return
    if isinstance(member.node, ast.Assign):
        types = [member.node.value]
    else:
        types = [
            getattr(n, key, None)
            for n in ast.walk(member.node)
            for key in ("annotation", "returns")
        ]
    for node in (node for each in filter(None, types) for node in ast.walk(each)):
        found = isinstance(node, ast.Name) and find(member.source.module, node.id)
        if (
            found
            and isinstance(found.node, ast.Assign)
            and isinstance(found.node.value, ast.BinOp | ast.Subscript)
        ):
            yield found
            yield from aliases(found)


def exports(module: str) -> list[Member]:
    """Its functions, then its classes, then the rest."""
    full = f"{PACKAGE}.{module}".rstrip(".")
    found = (find(full, name) for name in ast.literal_eval(find(full, "__all__").node.value))
    order = {Function: 0, ast.ClassDef: 1}
    return sorted(filter(None, found), key=lambda member: order.get(type(member.node), 2))


def link(text: str, heading: str) -> str:
    return f"[`{text}`](#{heading.lower().replace('.', '')})"


def render() -> str:
    index, body, seen, types = ["| Module | Names |", "|---|---|"], [], {}, []
    for module, guide in GUIDES.items():
        full = f"{PACKAGE}.{module}".rstrip(".")
        body += [f"## {full}", prose(ast.get_docstring(read(full).tree))]
        body.append(f"Guide: [{guide.partition('#')[0]}]({guide}).")
        links = []
        for member in exports(module):
            heading = f"{module or 'ad'}.{member.name}"
            first = seen.setdefault(member.node, heading)
            body.append(f"### {heading}")
            body += entry(member) if first == heading else [f"The same as {link(first, first)}."]
            types += aliases(member)
            links.append(link(member.name, heading))
        index.append(f"| {link(module or PACKAGE, full)} | {', '.join(links)} |")
    body += ["## Type aliases", "The signatures use these names, which are not exported."]
    body.append("\n".join(sorted({bullet(alias) for alias in types if alias.node not in seen})))
    return "\n\n".join(filter(None, [INTRODUCTION.strip(), "\n".join(index), *body])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
