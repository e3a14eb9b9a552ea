from ..api.test_descriptor_limits import chain
from ..helpers import ok


def test_a_client_may_decline_the_list_of_arguments(client_of):
    session = client_of().session()
    whole = ok(session("POST", "/primitives", json=chain(2)))
    minimal = ok(session("POST", "/primitives", json=chain(2), headers={"Prefer": "return=minimal"}))
    assert whole["args"].keys() == {"x", "y"}
    assert minimal == whole | {"args": {}, "cache_hit": True}
