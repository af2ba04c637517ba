"""Redis over TLS, with ACLs, and through Sentinel and Cluster, on real servers."""

import re
import subprocess

import pytest
import redis

from infra.errors import InputError
from infra.streams.address import Address
from infra.streams.broker import Broker
from rewardstream import Client, Sample
from tests.support.parts import ROOT, program
from tests.support.processes import Commands, free_port, wait_for

pytestmark = pytest.mark.slow

SAMPLES = [Sample(response=str(n % 2), ground_truth="1") for n in range(40)]


@pytest.fixture
def start(tmp_path):
    with Commands(tmp_path, program("redis-server")) as servers:

        def started(*options, config="", password=None):
            port = free_port()
            (file := tmp_path / f"{port}.conf").write_text(
                f"bind 127.0.0.1\nport {port}\nsave ''\ndbfilename {port}.rdb\n{config}"
            )
            process, client = (
                servers.start(file, *options),
                redis.Redis("127.0.0.1", port, password=password, protocol=2),
            )
            wait_for(lambda: "Ready to accept" in (log := process.log.read_text()) or "Sentinel ID" in log)
            return port, client, process

        yield started


@pytest.fixture
def served(commands, tmp_path):
    """Starts a reward worker on that URL, and returns a function that has it score."""
    (tmp_path / "config.yaml").write_text("{run: shared, rewards: {exact: exact}, redis: {lease: 2}}")

    def start_worker(url):
        worker = commands.start("reward-worker", "config.yaml", env={"REWARDSTREAM_REDIS__URL": url})

        def score():
            with Client.connect(url, run="shared", patience=60) as client:
                assert [score.reward for score in client.score(SAMPLES)] == [0, 1] * 20, worker.log.read_text()
            status = commands.run("status", "config.yaml", env={"REWARDSTREAM_REDIS__URL": url}).stdout
            assert "Scoring keeps up" in status

        return score

    return start_worker


async def refusal(url, run="shared"):
    with pytest.raises(InputError) as caught:
        async with Broker(url, run) as broker:
            await broker.call("XLEN", broker.keys.dead)
    return str(caught.value)


async def test_tls_and_the_acl_of_the_docs(start, served, commands, tmp_path):
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost", "-keyout", "key", "-out", "cert"]
    subprocess.run(
        [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject], cwd=tmp_path, check=True
    )
    tls = free_port()
    _, client, _ = start(config=f"tls-port {tls}\ntls-cert-file cert\ntls-key-file key\ntls-ca-cert-file cert")
    rule = re.search("ACL SETUSER .*", (ROOT / "docs/deployment.md").read_text())[0]
    client.execute_command(*rule.replace("PASSWORD", "p@ss").replace("RUN", "shared").split())
    own = f"ssl_certfile={tmp_path}/cert&ssl_keyfile={tmp_path}/key"
    url = f"rediss://rewardstream:p%40ss@localhost:{tls}?ssl_ca_certs={tmp_path}/cert&{own}"
    served(url)()
    jobs = commands.start("jobs", "work", "config.yaml", env={"REWARDSTREAM_REDIS__URL": url})
    wait_for(lambda: any(client.hget(key, "state") == b"idle" for key in client.keys("rq:worker:*")))
    jobs.terminate()
    assert (jobs.wait(20), client.acl_log()) == (0, [])
    assert "ssl_ca_certs" in await refusal(f"rediss://localhost:{tls}?{own}")
    assert "does not let the user" in await refusal(url, run="another")
    assert "refused the user or password" in (message := await refusal(url.replace("p%40ss", "hunter2")))
    assert "hunter2" not in message


def test_workers_follow_a_sentinel_failover(start, served):
    secret = "requirepass pw\nmasterauth pw\nrepl-diskless-sync-delay 0\n"
    port, master, process = start(config=secret, password="pw")
    _, replica, _ = start(config=f"{secret}replicaof 127.0.0.1 {port}", password="pw")
    wait_for(lambda: replica.info()["master_link_status"] == "up")
    rules = [f"monitor main 127.0.0.1 {port} 1", "auth-pass main pw", "down-after-milliseconds main 500"]
    watching = "\n".join(f"sentinel {rule}" for rule in rules)
    sentinel_port, sentinel, _ = start("--sentinel", config=f"requirepass other\n{watching}", password="other")
    score = served(
        f"redis+sentinel://:pw@127.0.0.1:{free_port()},127.0.0.1:{sentinel_port}/main?sentinel_password=other"
    )
    score()
    wait_for(lambda: any(known["master-link-status"] == "ok" for known in sentinel.sentinel_slaves("main")))
    master.wait(1, 1000)
    process.kill()
    score()
    assert replica.info()["role"] == "master"


async def test_a_run_finds_its_node_of_a_cluster_and_follows_a_failover(start, served):
    def node():
        name = f"cluster-config-file nodes-{(bus := free_port())}.conf\ncluster-port {bus}\nrepl-diskless-sync-delay 0"
        return *start(config=f"cluster-enabled yes\n{name}"), bus

    (seed, first, _, _), (port, owner, process, bus), (_, standby, _, _) = node(), node(), node()
    slot = first.execute_command("CLUSTER KEYSLOT", "{shared}")
    first.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, slot - 1)
    owner.execute_command("CLUSTER", "ADDSLOTSRANGE", slot, 16383)
    for other in (first, standby):
        other.execute_command("CLUSTER", "MEET", "127.0.0.1", port, bus)
    wait_for(lambda: all(b"cluster_state:ok" in c.execute_command("CLUSTER", "INFO") for c in (first, owner, standby)))
    standby.execute_command("CLUSTER", "REPLICATE", owner.execute_command("CLUSTER", "MYID"))
    assert "Use redis+cluster://" in await refusal(f"redis://127.0.0.1:{seed}")
    score = served(f"redis+cluster://127.0.0.1:{seed}")
    score()
    wait_for(
        lambda: standby.info()["master_link_status"] == "up" and b"slave" in first.execute_command("CLUSTER", "NODES")
    )
    process.kill()
    standby.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
    score()
    assert standby.dbsize() > 0 == first.dbsize()


def test_addresses_are_read_and_shown_without_their_password():
    address = Address.parse("rediss+sentinel://me:s%2Fcret@a,[::1]:7/main/2?sentinel_password=x")
    assert (address.hosts, address.master, str(address)) == ([("a", 26379), ("::1", 7)], "main", "a:26379,::1:7")
    assert address.options == {"username": "me", "password": "s/cret", "db": 2, "ssl": True, "sentinel_password": "x"}
    for url in (
        "redis+sentinel://a",
        "redis+cluster://a/0",
        "redis+other://a",
        "redis+cluster://a:port",
        "redis+cluster://",
    ):
        with pytest.raises(InputError, match="is not a URL such as"):
            Address.parse(url)
