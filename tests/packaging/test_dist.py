"""`make dist` in a fresh clone. Each package is installed elsewhere, and runs a first program."""

import os
import re
import shutil
import subprocess
import sys

import pytest

import semel
from scripts.version import COPIES, SOURCE
from sdks.builds import build_lock
from tests.packaging.clone import make
from tests.support.daemon import run
from tests.support.programs import ROOT, program

VERSION = semel.__version__
POM = """
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>shop</groupId><artifactId>shop</artifactId><version>1</version>
  <repositories><repository><id>semel</id><url>{repository}</url></repository></repositories>
  <dependencies>{dependency}</dependencies>
</project>
"""


def first_snippet(client, language):
    readme = (ROOT / "sdks" / client / "README.md").read_text()
    return re.search(rf"```{language}\n(.*?)```", readme, re.DOTALL)[1]


def tools_env():
    tools = [os.path.dirname(program(name)) for name in ("node", "go", "mvn")]
    return os.environ | {"PATH": os.pathsep.join([*tools, os.environ["PATH"]]), "CGO_ENABLED": "0"}


@pytest.fixture(scope="module")
def dist(clone, tmp_path_factory):
    """The packages, once the clone that built them has gone."""
    with build_lock():
        run(*make(clone, "dist"), env=tools_env())
    assert run(program("git"), "-C", clone, "status", "--porcelain") == ""
    moved = (clone / "dist").rename(tmp_path_factory.mktemp("packages") / "dist")
    shutil.rmtree(clone)
    return moved


@pytest.fixture
def shell(make_server, tmp_path):
    """Runs a command in an empty project, beside a new server."""
    env = tools_env() | {"SEMEL_ADDRESS": make_server().address}
    return lambda *command: run(*command, cwd=tmp_path, env=env)


def assert_charges_once(shell, *command):
    first, retry = (shell(*command).splitlines() for _ in range(2))
    assert first[0].startswith("charging")
    assert first[1:] == retry == ["ch_1"]


def test_every_copy_of_the_version_follows_its_source(tmp_path):
    for name in [*COPIES, SOURCE.relative_to(ROOT), "scripts/version.py"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    script = [sys.executable, tmp_path / "scripts/version.py"]
    run(*script, "--check")

    (tmp_path / SOURCE.relative_to(ROOT)).write_text('__version__ = "98.7.6"\n')
    stale = subprocess.run([*script, "--check"], capture_output=True, text=True)
    assert stale.returncode == 1 and "make version" in stale.stderr
    run(*script)
    run(*script, "--check")
    assert all("98.7.6" in (tmp_path / name).read_text() for name in COPIES)


def test_the_packages_are_named_for_the_version(dist):
    assert {path.name for path in dist.iterdir()} == {
        f"semel-{VERSION}-py3-none-any.whl",
        f"semel-{VERSION}.tar.gz",
        f"semel-{VERSION}.tgz",
        f"semel-go-{VERSION}.tar.gz",
        "maven",
    }
    jars = {path.name for path in dist.rglob("*.jar")}
    assert jars == {f"semel-{name}-{VERSION}.jar" for name in ("client", "spring-boot-starter")}


@pytest.mark.parametrize("name", [f"semel-{VERSION}-py3-none-any.whl", f"semel-{VERSION}.tar.gz"])
def test_python(name, dist, shell):
    shell(sys.executable, "-m", "venv", "--without-pip", "venv")
    pip = [sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "--no-compile"]
    shell(*pip, "--constraint", ROOT / "constraints.txt", dist / name)
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    code = code.replace('"127.0.0.1:50051"', "") + "print(semel.__version__)"
    assert shell("venv/bin/python", "-I", "-c", code) == f"{VERSION}\n"


def test_npm(dist, shell, tmp_path):
    (tmp_path / "package.json").write_text("{}")
    quietly = ["--prefer-offline", "--ignore-scripts", "--no-audit", "--no-fund"]
    shell(program("npm"), "install", *quietly, dist / f"semel-{VERSION}.tgz")
    (tmp_path / "charge.mjs").write_text(first_snippet("typescript", "js"))
    assert_charges_once(shell, program("node"), "charge.mjs")
    assert shell(program("node"), "--print", 'require("semel").VERSION') == f"{VERSION}\n"


def test_go(dist, shell, tmp_path):
    go = program("go")
    shell("tar", "-xzf", dist / f"semel-go-{VERSION}.tar.gz")
    shell(go, "mod", "init", "shop")
    shell(go, "mod", "edit", "-require=semel@v0.0.0", f"-replace=semel=./semel-go-{VERSION}")
    (tmp_path / "main.go").write_text(first_snippet("go", "go"))
    shell(go, "mod", "tidy")
    assert_charges_once(shell, go, "run", ".")
    assert f'Version = "{VERSION}"' in shell(go, "doc", "semel.Version")


def test_maven(dist, shell, tmp_path):
    pom = POM.format(repository=(dist / "maven").as_uri(), dependency=first_snippet("java", "xml"))
    (tmp_path / "pom.xml").write_text(pom)
    # An empty local repository, since the user's own may have Semel's jars from a checkout.
    maven = [program("mvn"), "-B", "-q", f"-Dmaven.repo.local={tmp_path}/repository"]
    plugin = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1"
    shell(*maven, f"{plugin}:build-classpath", "-Dmdep.outputFile=classpath")
    java = [program("java"), "-XX:TieredStopAtLevel=1", "-cp", (tmp_path / "classpath").read_text()]
    (tmp_path / "First.java").write_text(first_snippet("java", "java"))
    assert_charges_once(shell, *java, "First.java")
    show = "class V { public static void main(String[] a) { System.out.print(%s); } }"
    (tmp_path / "V.java").write_text(show % "dev.semel.Semel.VERSION")
    assert shell(*java, "V.java") == VERSION
