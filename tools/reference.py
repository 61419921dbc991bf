"""Writes docs/reference.md from the docstrings. `make reference` runs it.

It reads the source and imports none of it. So the page is the same under every version of Python and Keras,
and needs no optional dependency.
"""

import ast
import functools
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "reference.md"
PACKAGE = "tf_labelguard"
IMPORTS = "import keras\nimport numpy as np\nimport tensorflow as tf\nimport tf_labelguard as lg"

_LINE_LENGTH = 100
_TABLES = {"Args": "Argument", "Attributes": "Attribute"}
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Example):\n((?:(?: {4}.*)?(?:\n|$))+)", re.MULTILINE)
_KERAS_HOOKS = {"build", "call", "compute_mask", "compute_output_spec", "from_config", "get_config"}


@dataclass(frozen=True)
class Definition:
    """A class, function or constant, in the module that defines it."""

    module: str
    node: ast.stmt
    docstring: str


@dataclass(frozen=True)
class Entry:
    """A public name. `first_listed_as` is set if the page has the same object earlier."""

    package: str
    name: str
    definition: Definition
    first_listed_as: str | None

    @property
    def title(self) -> str:
        return f"{_short(self.package)}.{self.name}"


def public_modules(package: str = PACKAGE) -> list[str]:
    """The package, the packages inside it, and the modules that their `__all__` names."""
    inner = {path.parent.name for path in ROOT.joinpath(*package.split(".")).glob("[!_]*/__init__.py")}
    modules = [f"{package}.{name}" for name in sorted({*inner, *_declared_names(package)})]
    return [package, *(each for module in modules if _source_path(module) for each in public_modules(module))]


def public_names(module: str) -> list[str]:
    """The module's `__all__`, without the names of modules."""
    names = [name for name in _declared_names(module) if _source_path(f"{module}.{name}") is None]
    return sorted(names, key=str.lower)


def entries() -> Iterator[Entry]:
    titles: dict[Definition, str] = {}
    for module in public_modules():
        for name in public_names(module):
            if (definition := find(module, name)) is None:
                raise LookupError(f"{module}.__all__ has {name}, which it neither defines nor imports.")
            entry = Entry(module, name, definition, titles.get(definition))
            titles.setdefault(definition, entry.title)
            yield entry


def find(module: str, name: str) -> Definition | None:
    """Follows imports to the definition. A constant's docstring is the text on the line after it."""
    tree = _parsed(module)
    if tree is None:
        return None
    for node, following in zip(tree.body, [*tree.body[1:], None], strict=True):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return Definition(module, node, ast.get_docstring(node) or "")
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            is_text = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            return Definition(module, node, following.value.value if is_text else "")
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return find(node.module or "", alias.name)
    return None


def members(definition: Definition) -> dict[str, Definition]:
    """A class's public methods and properties that have a docstring, with those of its private bases."""
    if not isinstance(definition.node, ast.ClassDef):
        return {}
    found = {}
    for node in definition.node.body:
        is_listed = (
            isinstance(node, ast.FunctionDef) and node.name[0] != "_" and node.name not in _KERAS_HOOKS
        )
        if is_listed and (docstring := ast.get_docstring(node)):
            found[node.name] = Definition(definition.module, node, docstring)
    for base in _bases(definition):
        if base not in _public_definitions():
            found = {**members(base), **found}
    return dict(sorted(found.items()))


def examples() -> dict[str, str]:
    """The code of every example on the page, by the title of its class, function or method."""
    found = {}
    for entry in entries():
        if entry.first_listed_as is None:
            parts = {f"{entry.title}.{name}": part for name, part in members(entry.definition).items()}
            for title, part in {entry.title: entry.definition, **parts}.items():
                for heading, body in _SECTION.findall(part.docstring):
                    if heading == "Example":
                        found[title] = textwrap.dedent(body).strip()
    return found


def page() -> str:
    modules, listed = public_modules(), list(entries())
    summaries = {module: _module_docstring(module).split("\n\n")[0].replace("\n", " ") for module in modules}
    parts = [
        "# API reference",
        "<!-- fmt:off -->",  # Or `ruff format` would rewrite the signatures as calls.
        "`make reference` writes this page from the docstrings, so edit those. The tests run every example, "
        "after these imports:",
        _code(IMPORTS),
        _table("Package", [(_link(module), summary) for module, summary in summaries.items()]),
    ]
    for module in modules:
        own = [entry for entry in listed if entry.package == module]
        links = [_link(entry.first_listed_as or entry.title, entry.name) for entry in own]
        parts += [f"## `{module}`", _markdown(_module_docstring(module)), ", ".join(links)]
        parts += [_section(entry) for entry in own if entry.first_listed_as is None]
    return "\n\n".join(parts) + "\n"


def _declared_names(module: str) -> list[str]:
    found = find(module, "__all__")
    return [] if found is None else ast.literal_eval(found.node.value)


def _source_path(module: str) -> Path | None:
    path = ROOT.joinpath(*module.split("."))
    candidates = (path / "__init__.py", path.with_name(f"{path.name}.py"))
    return next((each for each in candidates if each.is_file()), None)


@functools.cache
def _parsed(module: str) -> ast.Module | None:
    path = _source_path(module)
    return None if path is None else ast.parse(path.read_text(encoding="utf-8"))


@functools.cache
def _public_definitions() -> dict[Definition, str]:
    return {entry.definition: entry.title for entry in entries() if entry.first_listed_as is None}


def _module_docstring(module: str) -> str:
    return ast.get_docstring(_parsed(module)) or ""


def _bases(definition: Definition) -> list[Definition]:
    """The base classes that this package defines."""
    bases = getattr(definition.node, "bases", ())
    return [found for base in bases if (found := find(definition.module, ast.unparse(base)))]


def _short(module: str) -> str:
    return "lg" if module == PACKAGE else module.removeprefix(f"{PACKAGE}.")


def _section(entry: Entry) -> str:
    definition = entry.definition
    parts = [f"### `{entry.title}`"]
    if (parameters := _parameters(definition)) is not None:
        parts.append(_code(_signature(entry.name, parameters, getattr(definition.node, "returns", None))))
    if bases := _public_bases(definition):
        parts.append(f"A subclass of {', '.join(bases)}.")
    parts.append(_markdown(definition.docstring))
    for name, member in members(definition).items():
        is_property = any("property" in ast.unparse(each) for each in member.node.decorator_list)
        call = name if is_property else f"{name}({', '.join(_parameters(member, annotated=False))})"
        parts.append(f"**`.{call}`**: {_markdown(member.docstring)}")
    return "\n\n".join(parts)


def _public_bases(definition: Definition) -> list[str]:
    """The nearest bases that a reader can look up: our public classes, and those of Keras."""
    written = map(ast.unparse, getattr(definition.node, "bases", ()))
    found = [f"`{name}`" for name in written if name.startswith(("keras.", "tf_keras."))]
    for base in _bases(definition):
        title = _public_definitions().get(base)
        found += [_link(title)] if title else _public_bases(base)
    return found


def _parameters(definition: Definition, *, annotated: bool = True) -> list[str] | None:
    """Of a function, or of a class's constructor or fields. None if there is nothing to show."""
    node = definition.node
    if isinstance(node, ast.FunctionDef):
        return _arguments(node.args, annotated)
    if not isinstance(node, ast.ClassDef):
        return None
    for part in node.body:
        if isinstance(part, ast.FunctionDef) and part.name == "__init__":
            return _arguments(part.args, annotated)
    fields = [part for part in node.body if isinstance(part, ast.AnnAssign)]
    if not fields:
        return next((_parameters(base) for base in _bases(definition)), None)
    keywords_only = any("kw_only=True" in ast.unparse(each) for each in node.decorator_list)
    return ["*"] * keywords_only + [
        _parameter(part.target.id, part.annotation, part.value)
        for part in fields
        if not part.target.id.startswith("_")
    ]


def _arguments(arguments: ast.arguments, annotated: bool) -> list[str]:
    def show(argument: ast.arg, default: ast.expr | None = None, stars: str = "") -> str:
        return _parameter(stars + argument.arg, argument.annotation if annotated else None, default)

    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    shown = [
        show(argument, default)
        for argument, default in zip(positional, defaults, strict=True)
        if argument.arg not in ("self", "cls")
    ]
    if arguments.vararg:
        shown.append(show(arguments.vararg, stars="*"))
    elif arguments.kwonlyargs:
        shown.append("*")
    shown += map(show, arguments.kwonlyargs, arguments.kw_defaults)
    return [*shown, show(arguments.kwarg, stars="**")] if arguments.kwarg else shown


def _parameter(name: str, annotation: ast.expr | None, default: ast.expr | None) -> str:
    if isinstance(default, ast.Call) and ast.unparse(default.func) == "field":
        given = {keyword.arg: keyword.value for keyword in default.keywords}
        factory = given.get("default_factory")
        default = given.get("default") if factory is None else ast.Call(factory, [], [])
    text = name if annotation is None else f"{name}: {_expression(annotation)}"
    return text if default is None else text + ("=" if annotation is None else " = ") + _expression(default)


def _expression(node: ast.expr) -> str:
    return ast.unparse(node).replace("'", '"')


def _signature(name: str, parameters: list[str], returns: ast.expr | None) -> str:
    end = ")" if returns is None else f") -> {_expression(returns)}"
    line = f"{name}({', '.join(parameters)}{end}"
    if len(line) <= _LINE_LENGTH:
        return line
    return "\n".join([f"{name}(", *(f"    {parameter}," for parameter in parameters), end])


def _markdown(docstring: str) -> str:
    def render(section: re.Match[str]) -> str:
        heading, body = section[1], textwrap.dedent(section[2]).strip()
        if heading == "Example":
            return _code(body) + "\n\n"
        lines = re.sub(r"\n +", " ", body).splitlines()
        if heading not in _TABLES:
            return f"{heading}: {' '.join(lines)}\n\n"
        pairs = (line.split(": ", 1) for line in lines)
        rows = [(", ".join(f"`{name}`" for name in names.split(", ")), text) for names, text in pairs]
        return _table(_TABLES[heading], rows) + "\n\n"

    return _SECTION.sub(render, docstring).strip()


def _table(heading: str, rows: list[tuple[str, str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows]
    return "\n".join([f"| {heading} | Meaning |", "|---|---|", *(f"| {line} |" for line in lines)])


def _code(text: str) -> str:
    # Not "python": tests/test_docs.py would run those blocks, signatures included.
    return f"```py\n{text}\n```"


def _link(title: str, text: str | None = None) -> str:
    return f"[`{text or title}`](#{title.replace('.', '').lower()})"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
