"""Logs, restarts and support archives, through a real controller."""

from tests.fleet.site import until


def test_logs_come_from_the_device(shared):
    page = shared.client.logs("ryzen-1", lines=10_000)
    assert any("connected to" in line.text for line in page.lines)
    assert "runs from" in shared.edgeward("logs", "ryzen-1", "--lines", 10_000).stdout
    until(lambda: not shared.client.logs("ryzen-1", after=shared.client.logs("ryzen-1").cursor).lines)
