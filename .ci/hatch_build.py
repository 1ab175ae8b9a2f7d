"""Build the flat scripts into a package, so that `train` and `evaluate` shadow nothing."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PackageHook(BuildHookInterface):  # type: ignore[type-arg]
    """Copies the root files and pipeline/ into udasd/, with their imports rewritten."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise RuntimeError("an editable install would be a frozen copy: run the checkout")
        root = Path(self.root)
        module_names = "|".join(["pipeline", *(path.stem for path in root.glob("*.py"))])
        import_pattern = re.compile(rf"^from (?=({module_names})\b)", re.MULTILINE)
        sources = {"__init__.py": "", "py.typed": ""}
        for path in [*root.glob("*.py"), *root.glob("pipeline/*.py")]:
            source = import_pattern.sub("from udasd.", path.read_text("utf-8"))
            sources[path.relative_to(root).as_posix()] = source

        self.staging = TemporaryDirectory()
        for name, source in sources.items():
            path = Path(self.staging.name, name)
            path.parent.mkdir(exist_ok=True)
            path.write_text(source, "utf-8")
            build_data["force_include"][str(path)] = f"udasd/{name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.staging.cleanup()
