"""Prints docs/reference.md from the options' own definitions. `make docs` runs it, and a test compares the two."""

from lengthgen import recipes
from lengthgen.cli.catalogue import families, options_of
from lengthgen.encodings.rope import Rotation
from lengthgen.encodings.rope_scaling import RopeScaling
from lengthgen.tasks import Task
from lengthgen.tasks.assembly import Arithmetic, BuiltInTask

SHARED = {
    "tasks": {
        "All but text": Task.Config,
        "From addition to minesweeper": BuiltInTask.Config,
        "addition and multiplication": Arithmetic.Config,
    },
    "encodings": {"rope and xpos": Rotation.Config},
    "scalings": {"All scalings": RopeScaling.Config},
}


def table(header, rows):
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows]
    return "\n".join(["| " + " | ".join(header) + " |", "|---" * len(header) + "|", *lines, ""])


def family_page(family, kinds):
    listed, rows = [], []
    configs = SHARED.get(family, {}) | {f"`{kind}`": config for kind, (_, config) in kinds.items()}
    for owner, config in configs.items():
        inherited = [option for base, option in listed if issubclass(config, base)]
        fresh = [option for option in options_of(config) if option not in inherited]
        listed += [(config, option) for option in fresh if not owner.startswith("`")]
        rows += [[owner, f"`{name}`", default, meaning] for name, default, meaning in fresh]
    yield f"## {'IDs' if family == 'ids' else family.capitalize()}\n"
    if family != "sections":
        yield table(["Kind", "What it is"], [[f"`{kind}`", summary] for kind, (summary, _) in kinds.items()])
    yield table(["Of", "Option", "Default", "Meaning"], rows)


def main():
    print("# Kinds, options and recipes\n")
    print("Made from the code by `make docs`. `lengthgen list` shows the same. A – is explained beside it.\n")
    for family, kinds in families().items():
        print(*family_page(family, kinds), sep="\n")
    print("## Recipes\n")
    print(table(["Name", "What it is"], [[f"`{name}`", recipes.summary(name)] for name in recipes.names()]), end="")


if __name__ == "__main__":
    main()
