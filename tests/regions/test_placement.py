"""Regions that disagree, and namespaces that move."""

import re

import grpc
import pytest
from grpc import StatusCode

from semel.v1 import idempotency_pb2 as pb
from semel.v1 import peer_pb2, peer_pb2_grpc
from tests.regions.world import refusal
from tests.support.waiting import eventually

CONFLICT = (StatusCode.FAILED_PRECONDITION, "PLACEMENT_CONFLICT")
NOT_AGREED = (StatusCode.UNAVAILABLE, "HOME_UNAVAILABLE")


def placed(setting):
    return f"[namespaces.pay]\n{setting}\n[namespaces.other]\nregional = true\n"


def await_stored_view(postgres, region):
    """A server acts on what the other region says a moment before it has stored that."""
    stored = "SELECT 1 FROM semel_notes WHERE name = 'view/eu/pay'"
    eventually(lambda: postgres.sql(stored, url=region.server.store))


def refused_move(server):
    """The confirmation code in the one line with which the server refuses to start."""
    before = len(server.log())
    server.start(wait=False)
    assert server.wait() == 2
    (line,) = server.log()[before:].splitlines()
    assert "namespace pay" in line
    return re.search(r"--confirm-move (\S+)", line)[1]


@pytest.mark.parametrize(
    ("in_us", "in_eu"),
    [
        ('home = "us"', 'home = "eu"'),
        ('home = "eu"', 'home = "us"'),
        ('home = "us"', 'store = "{}"'),
        ('store = "{}"', 'store = "{}"'),
    ],
    ids=["each its own home", "each the other's", "sticky and global", "two global stores"],
)
def test_regions_that_disagree_never_grant(start_regions, postgres, in_us, in_eu):
    regions = start_regions(*(placed(s.format(postgres.create_database())) for s in (in_us, in_eu)))

    def refused(region):
        answer = refusal(region.claim, "pay", "k")
        assert answer in (CONFLICT, NOT_AGREED)
        return answer == CONFLICT

    for region in regions:
        eventually(lambda region=region: refused(region))
        assert region.claim("other", "k").outcome == pb.OUTCOME_ACQUIRED


def test_a_home_grants_only_after_the_others_have_agreed_once(make_regions, postgres):
    us, eu = make_regions(placed('home = "us"'))
    us.server.start()
    assert refusal(us.claim, "pay", "k") == NOT_AGREED
    assert us.claim("other", "k").outcome == pb.OUTCOME_ACQUIRED

    eu.server.start()
    eventually(lambda: us.claim("pay", "k").attempt == 1, ignoring=grpc.RpcError)
    await_stored_view(postgres, us)
    eu.server.kill()
    us.server.restart()
    assert us.claim("pay", "later").outcome == pb.OUTCOME_ACQUIRED


def test_an_old_replica_does_not_agree_for_a_region_that_has_the_namespace(
    make_regions, make_server
):
    us, eu = make_regions(placed('home = "us"'), placed('home = "eu"'))
    eu.server.start()
    without = eu.server.config.replace('[namespaces.pay]\nhome = "eu"', "")
    old = make_server(eu.server.store, config=without, flags=eu.server.flags)
    eu.inbound.target = old.address
    us.server.start()
    asked = 'method="Describe",status="OK"'
    eventually(lambda: asked in old.get("/metrics")[1])
    assert refusal(us.claim, "pay", "k") == NOT_AGREED


def test_an_agreement_ends_when_its_namespace_is_dropped(start_regions):
    us, eu = start_regions(placed('home = "us"'), "[namespaces.other]\nregional = true\n")
    eventually(lambda: us.claim("pay", "k").attempt == 1, ignoring=grpc.RpcError)
    first, us.server.config = us.server.config, eu.server.config
    us.server.restart()
    eu.server.stop()  # It could have taken the namespace meanwhile.
    us.server.config = first
    us.server.restart()
    assert refusal(us.claim, "pay", "later") == NOT_AGREED


def test_a_disagreement_outlasts_a_restart_and_ends_when_it_is_mended(start_regions, postgres):
    us, eu = start_regions(placed('home = "us"'), placed("regional = true"))
    eventually(lambda: refusal(us.claim, "pay", "k") == CONFLICT)
    await_stored_view(postgres, us)
    eu.server.stop()
    us.server.restart()
    assert refusal(us.claim, "pay", "k") == CONFLICT

    eu.server.config = us.server.config
    eu.server.flags += ["--confirm-move", refused_move(eu.server)]
    eu.server.start()
    eventually(lambda: eu.claim("pay", "k").attempt == 1, ignoring=grpc.RpcError)
    assert us.claim("pay", "k").outcome == pb.OUTCOME_IN_PROGRESS


@pytest.mark.parametrize("in_eu", ["", 'home = "eu"'], ids=["it lacks the namespace", "it agrees"])
def test_regions_that_list_different_regions_have_not_agreed(make_regions, make_proxy, in_eu):
    """A region that never asks `us` could take the namespace at any time, and grant beside it."""
    other = "[namespaces.other]\nregional = true\n"
    us, eu = make_regions(placed(in_eu or 'home = "us"'), placed(in_eu) if in_eu else other)
    whole, home = us.server.config, eu if in_eu else us
    if in_eu:
        absent = make_proxy(us.server.address)
        absent.cut()
        us.server.config += f'[regions.ap]\naddress = "{absent.address}"\n'
    else:
        eu.server.config = other
    for region in (us, eu):
        region.server.start()

    def causes():
        return " ".join(line["cause"] for line in home.server.events("namespace_closed"))

    eventually(lambda: "lists the same [regions]: here they are eu, us, and there" in causes())
    assert refusal(home.claim, "pay", "k") == NOT_AGREED

    mended = us if in_eu else eu
    mended.server.config = whole if in_eu else whole.replace(placed('home = "us"'), other)
    mended.server.restart()
    eventually(lambda: home.claim("pay", "k").attempt == 1, ignoring=grpc.RpcError)


def test_a_home_stays_open_while_a_region_is_added_to_one_file_after_another(
    start_regions, make_proxy, postgres
):
    us, eu = start_regions(placed('home = "us"'))
    await_stored_view(postgres, us)
    absent = make_proxy(us.server.address)
    absent.cut()
    eu.server.config += f'[regions.ap]\naddress = "{absent.address}"\n'
    eu.server.restart()
    us.server.restart()
    # The second question shows that the first one's answer has been weighed.
    asked = r'method="Describe",status="OK"} (\d+)'

    def questions():
        return sum(map(int, re.findall(asked, eu.server.get("/metrics")[1])))

    before = questions()
    eventually(lambda: questions() >= before + 2)
    assert us.claim("pay", "k").outcome == pb.OUTCOME_ACQUIRED


def test_an_address_that_leads_back_to_the_same_region_is_no_agreement(make_regions):
    us, eu = make_regions(placed('home = "us"'))
    eu.inbound.target = us.server.address
    us.server.start()
    eventually(lambda: refusal(us.claim, "pay", "k") == CONFLICT)


def test_a_forwarded_operation_is_never_forwarded_again(start_regions):
    us, eu = start_regions(placed('home = "eu"'))
    claims = [{"claim": {"namespace": n, "key": "k", "fingerprint": "f"}} for n in ("pay", "other")]
    with us.channel() as channel:
        request = peer_pb2.ForwardRequest(operations=claims, region="eu")
        replies = peer_pb2_grpc.PeerServiceStub(channel).Forward(request).replies
    assert [reply.error.reason for reply in replies] == ["PLACEMENT_CONFLICT"] * 2
    eventually(lambda: eu.claim("pay", "k").attempt == 1, ignoring=grpc.RpcError)


def test_a_changed_store_needs_a_confirmation_that_fits_only_that_change(make_server, postgres):
    main, first, second = (postgres.create_database() for _ in range(3))
    server = make_server(main, config="[namespaces.pay]\n")
    server.stop()

    server.config = f'[namespaces.pay]\nstore = "{first}"\n'
    server.flags = ["--confirm-move", refused_move(server)]
    server.start().stop()

    server.config = f'[namespaces.pay]\nstore = "{second}"\n'
    assert refused_move(server) != server.flags[1]

    # The same database under another spelling is no move.
    server.config = f'[namespaces.pay]\nstore = "{first}?application_name=renamed"\n'
    server.flags = []
    assert server.start().running


def test_a_replica_left_behind_by_a_move_stops_granting(make_regions, make_server, postgres):
    us, _ = make_regions(placed("regional = true"))
    us.server.start()
    assert us.claim("pay", "before").outcome == pb.OUTCOME_ACQUIRED
    replica = make_server(us.server.store, config=us.server.config, flags=us.server.flags)
    replica.stop()
    elsewhere = f'[namespaces.pay]\nstore = "{postgres.create_database()}"'
    replica.config = replica.config.replace("[namespaces.pay]", elsewhere)
    replica.flags += ["--confirm-move", refused_move(replica)]
    replica.start()
    eventually(lambda: refusal(us.claim, "pay", "after") == CONFLICT)
