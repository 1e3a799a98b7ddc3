"""What the agent's metrics tell, and to whom."""

import http.client

from tests.support import monitoring
from tests.support.waiting import eventually

TOKEN = "only-for-the-scraper"


def test_only_the_token_gets_the_names_of_sandboxes(agent, node, cluster_dir, tmp_path):
    port, token_file = cluster_dir.ports.claim("metrics"), tmp_path / "token"

    def scrape(authorization=None):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        try:
            connection.request(
                "GET", "/metrics", headers={"Authorization": authorization} if authorization else {}
            )
            response = connection.getresponse()
        except ConnectionRefusedError:
            return None
        text = response.read().decode()
        connection.close()
        return text if response.status == 200 else response.status

    def assert_names_nothing(text):
        assert ["emberbox_store_bytes" in text, "secret-project" in text, name in text] == [
            True,
            False,
            False,
        ]

    agent.restart(metricsPort=port)
    name = agent.desired[agent.sandbox(namespace="secret-project")].name
    # The double has no cgroups.
    (jail,) = (node.store / "jails/firecracker").iterdir()
    (cgroup := node.control / "no-cgroups/emberbox" / jail.name).mkdir(parents=True)
    figures = {cgroup / "cpu.stat": "usage_usec 2000000\n", cgroup / "memory.current": "4096\n"}
    try:
        for path, text in figures.items():
            path.write_text(text)
        assert_names_nothing(scrape())
        assert_names_nothing(scrape("Bearer "))

        agent.restart(metricsPort=port, metricsTokenFile=token_file)
        assert_names_nothing(eventually(scrape))
        assert scrape("Bearer ") == 503
        token_file.write_text("\n")
        assert scrape("Bearer ") == 503
        token_file.write_text(f"{TOKEN}\n")
        assert_names_nothing(scrape())
        assert [scrape(each) for each in ("Bearer ", "Bearer é", f"Bearer {TOKEN}x", TOKEN)] == [401] * 4
        samples = monitoring.samples(scrape(f"Bearer {TOKEN}"))
    finally:
        for path in figures:
            path.unlink()
    whose = {"namespace": "secret-project", "sandbox": name}
    assert [each.value for each in samples if each.labels == whose] == [2, 4096]
