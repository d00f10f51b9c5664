"""Writes docs/api.md from the signatures and docstrings of the names that the manual shows.

It reads the source and imports none of it, so it needs no extra and no compiled extension.
"""

import ast
import re
from collections.abc import Iterator
from functools import cache
from itertools import filterfalse
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
COMMAND = "python docs/generate_api.py"

SECTIONS = {
    "Acting": [
        "fastdt.Policy",
        "fastdt.health.Health",
        "fastdt.introspection.Distribution",
        "fastdt.introspection.AttentionMaps",
        "fastdt.trace",
        "fastdt.accelerate",
        "fastdt.explain",
        "fastdt.planning.engine.Plan",
    ],
    "Datasets": [
        "fastdt.TrajectoryBuffer",
        "fastdt.data.Hindsight",
        "fastdt.data.Windows",
        "fastdt.data.Transitions",
        "fastdt.data.Environment",
    ],
    "Training": [
        "fastdt.train",
        "fastdt.finetune",
        "fastdt.learn",
        "fastdt.Planner",
        "fastdt.training.Prediction",
        "fastdt.training.fuse",
    ],
    "Experiments": [
        "fastdt.validate",
        "fastdt.experiments.validation.Validation",
        "fastdt.compare",
        "fastdt.experiments.runs.Comparison",
        "fastdt.experiments.runs.Group",
    ],
    "Environments": [
        "fastdt.envs.evaluate",
        "fastdt.envs.Evaluation",
        "fastdt.envs.make_envs",
        "fastdt.envs.rollout",
        "fastdt.envs.RolloutStep",
    ],
    "Checkpoints and models": [
        "fastdt.checkpoint.Checkpoint",
        "fastdt.spec.ModelSpec",
        "fastdt.spec.ActingSpec",
        "fastdt.spec.TrajectorySpec",
        "fastdt.models.DecisionTransformer",
    ],
    "Importing a fork": [
        "fastdt.interop.foreign.import_state_dict",
        "fastdt.interop.state_dict.StateDict",
        "fastdt.interop.state_dict.spec_for",
    ],
    "Attention kernels": [
        "fastdt_kernels.cached_attention",
        "fastdt_kernels.append_to_cache",
        "fastdt_kernels.causal_attention",
        "fastdt_kernels.flash_attention",
    ],
}
# The other methods of these classes serve fastdt itself. Any other class shows all its public ones.
MEMBERS = {
    "fastdt.checkpoint.Checkpoint": ["save"],
    "fastdt.spec.ModelSpec": [],
    "fastdt.spec.ActingSpec": [],
    "fastdt.spec.TrajectorySpec": [],
    "fastdt.models.DecisionTransformer": ["forward", "attention_maps"],
    "fastdt.interop.state_dict.StateDict": ["take", "table", "layers", "finish"],
}

Definition = ast.ClassDef | ast.FunctionDef


@cache
def read(module: str) -> tuple[ast.Module, list[str]]:
    """Returns a module's syntax tree and its lines."""
    path = (ROOT / "kernels" if module.startswith("fastdt_kernels") else ROOT).joinpath(
        *module.split(".")
    )
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8")
    return ast.parse(source), source.splitlines()


def find(name: str) -> tuple[Definition, list[str]]:
    """Follows imports to a name's definition, and returns it with the lines of its file."""
    module, _, last = name.rpartition(".")
    tree, lines = read(module)
    for node in ast.walk(tree):
        if isinstance(node, Definition) and node.name == last:
            return node, lines
        if isinstance(node, ast.ImportFrom) and last in [alias.name for alias in node.names]:
            return find(f"{node.module}.{last}")
    raise LookupError(f"{name} does not exist: change SECTIONS in {__file__}")


def is_property(function: ast.FunctionDef) -> bool:
    return any(ast.unparse(each).endswith("property") for each in function.decorator_list)


def result(function: ast.FunctionDef) -> str:
    return ast.unparse(function.returns).strip("'") if function.returns else "None"


def signature(name: str, function: ast.FunctionDef) -> str:
    """Returns the function as a caller sees it, with a line for each parameter if it is long."""
    arguments = re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(function.args))
    arrow = "" if result(function) == "None" else f" -> {result(function)}"
    parameters, depth = [""], 0
    for piece in re.split(r"(, |[][()])", arguments):
        depth += (piece in ("(", "[")) - (piece in (")", "]"))
        if piece == ", " and depth == 0:
            parameters.append("")
        else:
            parameters[-1] += piece
    parameters = [each.replace("=", " = ", 1) for each in parameters]
    if len(line := f"{name}({', '.join(parameters)}){arrow}") <= 100:
        return line
    return f"{name}(\n" + "".join(f"    {each},\n" for each in parameters) + f"){arrow}"


def fields(node: ast.ClassDef, lines: list[str]) -> str:
    """Returns the class's fields as the source has them, since comments describe them."""
    found = [each for each in node.body if isinstance(each, ast.AnnAssign)]
    if not found:
        return ""
    start = found[0].lineno - 1
    while lines[start - 1].lstrip().startswith("#"):
        start -= 1
    return "\n".join(line.removeprefix("    ") for line in lines[start : found[-1].end_lineno])


def code(text: str) -> str:
    return text and f"```text\n{text}\n```"


def docstring(node: Definition) -> str:
    """Returns the docstring as Markdown, in which the entries of "Args:" and its like are lists."""
    text = re.sub(r"\n {8,}", " ", ast.get_docstring(node) or "")
    text = re.sub(r"(?m)^ {4}(\w+(?:, \w+)*): ", r"- `\1`: ", text)
    text = re.sub(r"(?m)^ {4}", "", text)
    return re.sub(r"(?m)^(Args|Returns|Raises|Yields):$", r"**\1**\n", text)


def describe(name: str) -> Iterator[str]:
    """Yields the paragraphs of one name's entry, of which some may be empty."""
    node, lines = find(name)
    yield f"### `{name}`"
    if isinstance(node, ast.FunctionDef):
        yield from (code(signature(node.name, node)), docstring(node))
        return
    yield from (docstring(node), code(fields(node, lines)))
    members = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
    if constructor := members.get("__init__"):
        yield from (code(signature(node.name, constructor)), docstring(constructor))
    shown = [members[each] for each in MEMBERS.get(name, members) if not each.startswith("_")]
    yield "\n".join(
        f"- `{each.name}: {result(each)}`" + (f": {text}" if (text := docstring(each)) else "")
        for each in filter(is_property, shown)
    )
    for method in filterfalse(is_property, shown):
        yield f"#### `{node.name}.{method.name}`"
        yield from (code(signature(method.name, method)), docstring(method))


def page() -> str:
    parts = ["# API reference", f"`{COMMAND}` writes this page from the docstrings."]
    parts.append(
        "\n".join(
            f"- [{title}](#{title.lower().replace(' ', '-')}): "
            + ", ".join(f"`{name.rpartition('.')[2]}`" for name in names)
            for title, names in SECTIONS.items()
        )
    )
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names:
            parts.extend(filter(None, describe(name)))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
