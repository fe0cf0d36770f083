"""The docs' programs, built outside the checkout from the packages as users get them."""

import os
import re

import pytest

from sdks.builds import SDKS, make
from semel import __version__
from tests.support.daemon import run
from tests.support.programs import program

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1200)]


def snippets(client, language):
    return re.findall(rf"```{language}\n(.*?)```", (SDKS / client / "README.md").read_text(), re.S)


NODE_FIRST, NODE_TRANSACTION = snippets("typescript", "js")
[NODE_PROVIDER] = snippets("typescript", "ts")
GO_FIRST, GO_TRANSACTION, GO_PROVIDER = snippets("go", "go")


@pytest.fixture(scope="module")
def env(server):
    tools = os.pathsep.join(os.path.dirname(program(name)) for name in ("node", "go"))
    path = tools + os.pathsep + os.environ["PATH"]
    return os.environ | {"PATH": path, "SEMEL_ADDRESS": server.address, "CGO_ENABLED": "0"}


@pytest.fixture(scope="module")
def node_project(tmp_path_factory, env):
    project = tmp_path_factory.mktemp("node")
    make("typescript")
    npm = program("npm")
    run(npm, "pack", "--pack-destination", project, cwd=SDKS / "typescript", env=env)
    (project / "package.json").write_text("{}")
    quietly = ["--prefer-offline", "--ignore-scripts", "--no-audit", "--no-fund"]
    run(npm, "install", *quietly, f"./semel-{__version__}.tgz", "pg@8.23.1", cwd=project, env=env)
    return project


@pytest.fixture(scope="module")
def go_project(tmp_path_factory, env):
    project = tmp_path_factory.mktemp("go")
    go = program("go")
    run(go, "mod", "init", "shop", cwd=project, env=env)
    edit = ["-require", "semel@v0.0.0", "-replace", f"semel={SDKS / 'go'}"]
    run(go, "mod", "edit", *edit, cwd=project, env=env)
    (project / "billing").mkdir()
    (project / "billing/billing.go").write_text(GO_PROVIDER)
    (project / "billing/pay.go").write_text(GO_TRANSACTION)
    run(go, "mod", "tidy", cwd=project, env=env)
    return project


def assert_runs_once(*command, **options):
    first, retry = (run(*command, **options).splitlines() for _ in range(2))
    assert first[0].startswith("charging")
    assert first[1:] == retry == ["ch_1"]


def test_from_esm(node_project, env):
    (node_project / "charge.mjs").write_text(NODE_FIRST.replace("order-1", "esm"))
    assert_runs_once(program("node"), "charge.mjs", cwd=node_project, env=env)


def test_from_commonjs_and_without_closing(node_project, env):
    _, _, body = NODE_FIRST.replace("order-1", "cjs").partition("\n")
    body = body.replace("await client.close();", "")
    code = f'const {{ Client }} = require("semel");\n(async () => {{{body}}})();'
    (node_project / "charge.cjs").write_text(code)
    assert_runs_once(program("node"), "charge.cjs", cwd=node_project, env=env, timeout=120)


def test_a_transaction_in_node(node_project, env, postgres, database):
    postgres.sql("CREATE TABLE payments (id serial, amount int)", url=database)
    (node_project / "pay.mjs").write_text(NODE_TRANSACTION)
    env = env | {"DATABASE_URL": database}
    assert [run(program("node"), "pay.mjs", cwd=node_project, env=env) for _ in "12"] == ["1\n"] * 2
    assert postgres.sql("SELECT amount FROM payments", url=database) == [(1999,)]


def test_once_sees_the_projects_own_pg(node_project, env, database):
    (node_project / "inside.mjs").write_text("""
        import { Client } from "semel";
        import pg from "pg";

        const db = new pg.Client(process.env.DATABASE_URL);
        await db.connect();
        await db.query("BEGIN");
        const options = { operation: "in", scope: "", key: "k", payload: 1, onUnknown: "hold" };
        const call = new Client().once(options, () => db.query("CREATE TABLE paid ()"));
        console.log(await call.catch((error) => error.message));
        await db.end();
    """)
    printed = run(
        program("node"), "inside.mjs", cwd=node_project, env=env | {"DATABASE_URL": database}
    )
    assert "use onceInTransaction" in printed


def test_the_types_come_with_the_package(node_project, env):
    mistake = """
    // @ts-expect-error: neither onUnknown nor reconcile
    client.once({ operation: "charge", scope: "", key: "k", payload: 1 }, () => 1);
    // @ts-expect-error: no scope
    client.once({ operation: "charge", key: "k", payload: 1, onUnknown: "hold" }, () => 1);
    export const at: Promise<{ at: Date }> = charge({} as Provider, "a", "o", 1n);
    """
    for name in ("charge.mts", "charge.cts"):
        (node_project / name).write_text(NODE_PROVIDER + mistake)
    tsc = SDKS / "typescript/node_modules/.bin/tsc"
    flags = ["--strict", "--noEmit", "--module", "nodenext", "--types", "node"]
    run(tsc, *flags, "charge.mts", "charge.cts", cwd=node_project, env=env)


def test_from_go(go_project, env):
    (go_project / "main.go").write_text(GO_FIRST.replace("order-1", "go"))
    run(program("go"), "vet", "./...", cwd=go_project, env=env)
    run(program("go"), "build", "-o", "shop", cwd=go_project, env=env)
    assert_runs_once(go_project / "shop", env=env)


def test_go_replays_node(node_project, go_project, env):
    (node_project / "charge.mjs").write_text(NODE_FIRST)
    (go_project / "main.go").write_text(GO_FIRST)
    assert "charging" in run(program("node"), "charge.mjs", cwd=node_project, env=env)
    assert run(program("go"), "run", ".", cwd=go_project, env=env) == "ch_1\n"
