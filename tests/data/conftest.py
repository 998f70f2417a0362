import socket

import pytest


@pytest.fixture
def loopback_only(monkeypatch):
    """Stops any look-up of another host before it is made, and fails the test."""
    attempts, look_up = [], socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        if host != "127.0.0.1":
            attempts.append(host)
            pytest.fail(f"tried to reach {host}")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", "*")
    yield
    assert attempts == []


@pytest.fixture
def closed_port():
    """A loopback port that is reserved, but on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]
