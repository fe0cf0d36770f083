import re
import subprocess

import psutil
import pytest
import yaml

import semel
from tests.deploy.image import Container
from tests.support.daemon import run
from tests.support.programs import ROOT, program
from tests.support.waiting import eventually

COMPOSE = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]


def test_hadolint_finds_nothing():
    assert run(program("hadolint"), ROOT / "Dockerfile") == ""


def test_the_image_refuses_to_serve_with_no_store(image):
    refused = subprocess.run(
        [*image.entrypoint, *image.cmd], env=image.env, capture_output=True, text=True, timeout=60
    )
    assert refused.returncode != 0
    assert "store" in refused.stderr


def test_the_compose_file_agrees_with_the_image(image):
    service, postgres = COMPOSE["semel"], COMPOSE["postgres"]["environment"]
    published = [port.split(":") for port in service["ports"]]
    assert {host for host, _, _ in published} == {"127.0.0.1"}
    assert {int(port) for _, _, port in published} == image.ports
    login = f"{postgres['POSTGRES_USER']}:{postgres['POSTGRES_PASSWORD']}@postgres:"
    assert login in service["environment"]["SEMEL_STORE"]


def test_the_compose_services_serve_a_claim_and_a_replay(image, make_postgres, make_redis, closing):
    postgres = make_postgres()
    postgres.sql("CREATE ROLE semel LOGIN")
    postgres.sql("CREATE DATABASE semel OWNER semel")
    _, *flags = COMPOSE["redis"]["command"]
    redis = make_redis({k[2:]: f'"{v}"' for k, v in zip(flags[::2], flags[1::2], strict=True)})
    addresses = {"postgres:5432": postgres.address, "redis:6379": redis.address}
    env = {
        name: re.sub("|".join(addresses), lambda match: addresses[match[0]], value)
        for name, value in COMPOSE["semel"]["environment"].items()
    }
    container = closing(Container(image, COMPOSE["semel"]["command"], env))
    assert psutil.Process(container.pid).uids().effective != 0

    client = closing(semel.Client(container.address))
    grant = client.claim("order-1", scope="", fingerprint="f")
    client.complete("order-1", grant.token, semel.Result(body=b"paid"))

    def replay_is_copied():
        assert client.claim("order-1", scope="", fingerprint="f").result.body == b"paid"
        return redis.client.dbsize()

    eventually(replay_is_copied)

    check = [part.replace("127.0.0.1:9464", container.ops_address) for part in image.healthcheck]
    container.execute(*check)
    assert container.stop() == 0
    with pytest.raises(AssertionError, match="ConnectionRefusedError"):
        container.execute(*check)
