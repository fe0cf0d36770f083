"""Copies the version from client/semel/__init__.py into the files that cannot read it there.

`make version` runs this. With --check it changes nothing, and fails if a copy is out of date.
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCE = ROOT / "client/semel/__init__.py"

_MAVEN = r"<artifactId>semel-[\w-]+</artifactId>\s*<version>"
# Each file, and the text that comes just before the version in it.
COPIES = {
    "deploy/kubernetes/image/kustomization.yaml": "newTag: ",
    "sdks/go/README.md": "semel-go-",
    "sdks/go/version.go": 'Version = "',
    "sdks/java/README.md": _MAVEN,
    "sdks/java/client/pom.xml": _MAVEN,
    "sdks/java/client/src/main/java/dev/semel/Semel.java": 'VERSION = "',
    "sdks/java/drivers/pom.xml": _MAVEN,
    "sdks/java/pom.xml": _MAVEN,
    "sdks/java/spring-boot-starter/pom.xml": _MAVEN,
    "sdks/typescript/README.md": "/semel-",
    "sdks/typescript/package-lock.json": r'"name": "semel",\s*"version": "',
    "sdks/typescript/package.json": r'"name": "semel",\s*"version": "',
    "sdks/typescript/src/index.ts": 'VERSION: string = "',
}


def main(check: bool) -> None:
    [version] = re.findall(r'^__version__ = "(.+)"$', SOURCE.read_text(), re.MULTILINE)
    if not re.fullmatch(r"\d+\.\d+\.\d+", version):
        sys.exit(f"The version is {version}, but every package format needs three plain numbers.")
    stale = []
    for name, before in COPIES.items():
        old = (ROOT / name).read_text()
        new, found = re.subn(rf"({before})\d+\.\d+\.\d+", rf"\g<1>{version}", old)
        if not found:
            sys.exit(f"{name} has no version where {Path(__file__).name} looks for one.")
        if new != old and check:
            stale.append(name)
        elif new != old:
            (ROOT / name).write_text(new)
    if stale:
        sys.exit(f"Run `make version`. These do not say {version}: {', '.join(stale)}")


if __name__ == "__main__":
    main(check=sys.argv[1:] == ["--check"])
