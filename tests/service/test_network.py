import socket

import pytest

from tensorwire_service.network import listen


@pytest.mark.parametrize("has_ipv6", [True, False])
def test_the_address_of_two_colons_takes_every_family_that_there_is(monkeypatch, has_ipv6):
    if has_ipv6 and not socket.has_dualstack_ipv6():
        pytest.skip("no IPv6")
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: has_ipv6)
    with listen("::", 0) as listener:
        assert listener.family == (socket.AF_INET6 if has_ipv6 else socket.AF_INET)
        for host in ["127.0.0.1", "::1"][: 1 + has_ipv6]:
            socket.create_connection((host, listener.getsockname()[1])).close()
